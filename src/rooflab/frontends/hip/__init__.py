"""HIP programs and AMD code objects: a compiler driver, and a stand-in for the HIP runtime."""
