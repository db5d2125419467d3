"""What each instruction computes. `decoder` picks the module for an instruction, and that module builds its Step."""
