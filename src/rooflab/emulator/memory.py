"""The card's address space. Allocations lie far apart, so that no overrun of one lands in another."""

import itertools
from dataclasses import dataclass, field

import numpy as np

from rooflab.emulator.marks import Marks, Origins
from rooflab.errors import RooflabError

SLOT_BITS = 34
# A 32-bit element offset that wraps lands up to 2^35 bytes before its allocation.
_GUARD_SLOTS = 4
_FIRST_SLOT = 8
_ELEMENTS = {size: np.dtype(f"u{size}" if size in (1, 2, 4, 8) else f"V{size}") for size in range(1, 65)}


def slot_address(slot: int) -> int:
    return (2 * slot + 1) << (SLOT_BITS - 1)


# What the runtime gives every launch: its arguments, the kernel's image, and the buffer that printing goes through.
ARGUMENTS, IMAGE, HOSTCALL = (slot_address(slot) for slot in (1, 2, 3))


@dataclass(eq=False)
class Allocation:
    """`data` is None where a dry run does not know it. What the runtime provides has no `slots`.

    `exact_sums` is how the first launch with matrix instructions that was given it added.
    It counts as written, until a front end sets its `marks`. Its `number` is never used again, as its address may be.
    """

    address: int
    nbytes: int
    data: np.ndarray | None
    slots: range = range(0)
    exact_sums: bool | None = None
    marks: Marks = field(default_factory=Marks)
    number: int = field(default_factory=itertools.count().__next__)


class Memory:
    """Slots are taken in turn, so a stale pointer finds nothing until thousands of allocations later.

    Every address is below `end`.
    """

    def __init__(self, end: int = 2**47) -> None:
        self._count = end >> SLOT_BITS
        self.slots: dict[int, Allocation] = {}
        self.origins = Origins()
        self.heap: dict[int, Allocation] = {}  # by address: those that kernels have made
        self._freed: dict[int, range] = {}  # by slot: the addresses of the last allocation that was freed there
        self._next = _FIRST_SLOT

    def allocate(self, nbytes: int, data: np.ndarray | None = None) -> Allocation:
        guard = _GUARD_SLOTS if nbytes >= 2**31 else 0
        count = 1 + 2 * guard + (nbytes >> SLOT_BITS)
        starts = itertools.chain(
            range(self._next, self._count - count + 1), range(_FIRST_SLOT, self._count - count + 1)
        )
        first = next((at for at in starts if self.slots.keys().isdisjoint(range(at, at + count))), None)
        if first is None:
            raise RooflabError(
                f"kernels can be given at most {self._count:,} live allocations, of {self._count >> 6} TiB in all"
            )
        self._next = first + count
        allocation = Allocation(slot_address(first + guard), nbytes, data, range(first, first + count))
        self.slots.update(dict.fromkeys(allocation.slots, allocation))
        return allocation

    def free(self, allocation: Allocation) -> None:
        for slot in allocation.slots:
            del self.slots[slot]
            self._freed[slot] = range(allocation.address, allocation.address + allocation.nbytes)

    def was_freed(self, address: int) -> bool:
        return address >> SLOT_BITS not in self.slots and address in self._freed.get(address >> SLOT_BITS, ())


def elements(data: np.ndarray, size: int) -> np.ndarray:
    """The element of `size` bytes that starts at each byte."""
    return np.ndarray(max(0, len(data) - size + 1), _ELEMENTS[size], data, strides=(1,))


def gather(data: np.ndarray, offsets: np.ndarray, size: int) -> np.ndarray:
    """`size` bytes from each offset, as dwords along a new last axis. Fewer than four are extended with zeros."""
    if size & (size - 1) or np.bitwise_or.reduce(offsets, axis=None) & (size - 1):
        found = elements(data, size)[offsets]
    else:
        aligned = data[: len(data) & -size].view(_ELEMENTS[size])
        found = aligned.take(offsets >> (size.bit_length() - 1), mode="wrap")
    found = np.ascontiguousarray(found)[..., None]
    return found.astype(np.uint32) if size < 4 else found.view(np.uint32)


def as_elements(dwords: np.ndarray, size: int) -> np.ndarray:
    """The inverse of what `gather` does to each element."""
    if size < 4:
        return dwords[..., 0].astype(_ELEMENTS[size])
    return np.ascontiguousarray(dwords).view(_ELEMENTS[size])[..., 0]


def picked(active: np.ndarray | None, *arrays: np.ndarray) -> list[np.ndarray]:
    """The active lanes of each array, flat and in the same order."""
    if active is None:
        return [array.ravel() for array in np.broadcast_arrays(*arrays)]
    mask, *spread = np.broadcast_arrays(active, *arrays)
    return [array[mask] for array in spread]


def scatter(data: np.ndarray, offsets: np.ndarray, dwords: np.ndarray, size: int, active: np.ndarray | None) -> None:
    """Where lanes write to one address, the last wins."""
    where, values = picked(active, offsets, as_elements(dwords, size))
    if size & (size - 1) or np.bitwise_or.reduce(where) & (size - 1):
        elements(data, size)[where] = values
    else:
        data[: len(data) & -size].view(_ELEMENTS[size]).put(where >> (size.bit_length() - 1), values)
