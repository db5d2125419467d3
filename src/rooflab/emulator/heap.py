"""`malloc` and `free` in a kernel. Each block is an allocation of its own, so every check applies to it."""

import numpy as np

from rooflab.emulator.machine import Waves
from rooflab.emulator.marks import Marks
from rooflab.emulator.stops import Trapped, Unsupported
from rooflab.errors import RooflabError

# Smaller blocks than this run out of slots before they reach the limit in bytes.
_LARGE_BYTES, _MOST_BYTES = 2**17, 2**30


def use_heap(waves: Waves, index: int, address: int, size: int) -> int:
    """Frees the block at `address`, or else gives a new one of `size` bytes."""
    machine, memory = waves.machine, waves.machine.setup.memory
    if machine.dry:
        raise Unsupported("a dry run has no `malloc` or `free` in a kernel; use `rooflab emulate`")
    if address:
        if address not in memory.heap:
            raise Trapped(index, waves.ordinal, "it frees an address that `malloc` did not give, or frees it twice")
        memory.free(freed := memory.heap.pop(address))
        del machine.slots[freed.slots[0]]
    if address or not size:
        return 0
    if size > _LARGE_BYTES and size + sum(each.nbytes for each in memory.heap.values()) > _MOST_BYTES:
        raise Unsupported("kernels may hold at most 1 GiB from `malloc`")
    try:
        block = memory.allocate(size, np.full(size, 0xFF, np.uint8))
    except RooflabError as error:
        raise Unsupported(str(error)) from None
    block.marks = Marks.unwritten(size)
    memory.heap[block.address] = machine.slots[block.slots[0]] = block
    return block.address
