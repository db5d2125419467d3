"""The stand-in for Triton's driver: its launches, its autotuner and its compiler's errors."""
