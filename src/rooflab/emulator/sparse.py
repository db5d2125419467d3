"""Arrays with an item for each byte of an allocation, which may be far larger than what a launch touches."""

import mmap
import sys

import numpy as np
from numpy.typing import DTypeLike

_LARGE_BYTES = 2**28
_MAP_NORESERVE = 0x4000


def zeros(count: int, dtype: DTypeLike) -> np.ndarray:
    """As `np.zeros`. On Linux a large one takes memory only where it is written, and may exceed the machine's."""
    if (nbytes := count * np.dtype(dtype).itemsize) < _LARGE_BYTES or sys.platform != "linux":
        return np.zeros(count, dtype)
    return np.frombuffer(mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE | _MAP_NORESERVE), dtype)
