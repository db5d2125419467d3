"""Memory for a large tensor, such as a KV cache, that takes up room only where it is written.

One piece of a file is mapped again and again, copy on write. That needs Linux.
"""

import ctypes
import functools
import mmap
import os
from typing import IO

import numpy as np
import torch

POOL_BYTES = 2**28
"""A tensor counts as a pool from this size."""
HAS_POOLS = hasattr(os, "memfd_create")
# A prime number of pages, so that an offset which is wrong by a power of two does not find the same values.
PERIOD_BYTES = 8191 * mmap.PAGESIZE
_MAP_FIXED, _MAP_NORESERVE = 0x10, 0x4000


def _file_of(content: bytes) -> IO[bytes]:
    file = os.fdopen(os.memfd_create("rooflab-pool"), "wb")
    file.write(content * (PERIOD_BYTES // len(content)))
    file.flush()
    return file


_file_of_element = functools.lru_cache(maxsize=4)(_file_of)


def repeated(content: bytes, nbytes: int) -> np.ndarray:
    """A writable array of bytes that repeats `content`, whose length must divide PERIOD_BYTES."""
    flags = mmap.MAP_PRIVATE | _MAP_NORESERVE
    array = np.frombuffer(mmap.mmap(-1, nbytes, flags), np.uint8)
    if not content.strip(b"\0"):
        return array
    file = _file_of(content) if len(content) == PERIOD_BYTES else _file_of_element(content)
    map_at = ctypes.CDLL(None, use_errno=True).mmap
    map_at.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]
    map_at.restype = ctypes.c_void_p
    for start in range(0, nbytes, PERIOD_BYTES):
        address, length = array.ctypes.data + start, min(PERIOD_BYTES, nbytes - start)
        if map_at(address, length, mmap.PROT_READ | mmap.PROT_WRITE, flags | _MAP_FIXED, file.fileno(), 0) != address:
            raise MemoryError(os.strerror(ctypes.get_errno()))
    return array


def pool_like(meta: torch.Tensor, pattern: torch.Tensor) -> torch.Tensor:
    """A CPU tensor with the layout of `meta`, whose storage repeats the flat tensor `pattern`."""
    data = repeated(pattern.view(torch.uint8).numpy().tobytes(), meta.untyped_storage().nbytes())
    storage = torch.from_numpy(data).untyped_storage()
    pool = torch.empty(0, dtype=meta.dtype).set_(storage, 0, meta.shape, meta.stride())
    return pool.requires_grad_(meta.requires_grad)
