"""Where a Triton launch goes: to the GPU that is present, through a dry run, or through the emulator."""

from rooflab.backends.dry_run import compile_launches, dry
from rooflab.backends.emulation import emulated
from rooflab.backends.real import record_launches, watch_launches
from rooflab.frontends.stand_in import NotEmulated

__all__ = ["NotEmulated", "compile_launches", "dry", "emulated", "record_launches", "watch_launches"]
