"""A kernel's machine code: the Kernel, its readers, its decoded instructions and its control flow."""

from rooflab.hardware.target import current_target

__all__ = ["current_target"]
