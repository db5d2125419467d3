"""The Python API: a function for each command, and the `Chapter` and `Experiment` that notebooks are written with."""
