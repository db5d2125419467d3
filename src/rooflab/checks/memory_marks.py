"""How loads, stores and atomics read and change the marks of global memory and of LDS.

Marks come and go as dwords, shaped [workgroup, wave, lane, dword].
"""

from collections.abc import Callable, Hashable
from typing import NamedTuple

import numpy as np

from rooflab.checks.register_marks import FROM_MEMORY, Marked
from rooflab.emulator.accesses import Access
from rooflab.emulator.machine import Batch, Waves
from rooflab.emulator.marks import COMPUTED, UNREAD, Marks
from rooflab.emulator.memory import gather, picked, scatter
from rooflab.emulator.registers import ALL_BITS

# An access that has at most this many addresses is remembered once it has nothing left to mark or to find.
_REMEMBERED_LANES = 1024


class MarkedBytes(NamedTuple):
    """The bytes that an access reaches: `size` at each of the `positions` of its `active` lanes."""

    marks: Marks
    nbytes: int
    positions: np.ndarray
    active: np.ndarray | None
    size: int

    def load(self, first_read: Callable[[], int]) -> Marked | None:
        """None if nothing is marked. `first_read` gives the origin for bytes that nothing has read before."""
        if (bits := self.marks.bits) is None:
            return None
        if (beyond := int(self.positions.max()) + self.size - len(bits)) > 0:  # The compiler has widened it.
            bits = np.pad(bits, (0, beyond), "edge")
        found = gather(bits, self.positions, self.size)
        if self.active is not None and found.any():
            found = found * self.active[..., None]
        if not found.any():
            return None
        if self.marks.origins is None:
            return Marked(found, (found != 0) * np.uint32(first_read() | FROM_MEMORY))
        each = self.positions[..., None, None] + np.arange(self.size).reshape(-1, min(self.size, 4))
        origins = (self.marks.origins.take(each, mode="clip") * (bits.take(each) != 0)).max(-1).astype(np.uint32)
        if ((unread := origins == UNREAD) & (found != 0)).any():
            origins = np.where(unread, np.uint32(first_read()), origins)
        return Marked(found, (origins | FROM_MEMORY) * (found != 0))

    def store(self, new: Marked | None) -> None:
        if new is None:
            if self.marks.bits is not None:
                zeros = np.zeros((1, 1, 1, -(-self.size // 4)), np.uint32)
                scatter(self.marks.bits, self.positions, zeros, self.size, self.active)
            return
        bits, origins = self.marks.arrays(self.nbytes)
        for byte in range(self.size):
            dword, shift = byte // 4, byte % 4 * 8
            lanes = picked(self.active, self.positions + byte, new.bits[..., dword] >> shift, new.origins[..., dword])
            inside = lanes[0] < self.nbytes
            where, marked, origin = (each[inside] for each in lanes)
            bits[where], origins[where] = marked, origin

    def update(self, name: str, old: Marked | None, operand: Marked | None) -> None:
        """What an atomic leaves, given what it found and what it was given."""
        if ("swap" in name and "cmp" not in name) or "xchg" in name:
            self.store(operand)
        elif inputs := [each for each in (old, operand) if each]:
            bits = inputs[0].bits | inputs[-1].bits
            if "_pk_" in name:
                bits = ((bits & 0xFFFF != 0) * 0xFFFF | (bits >> 16 != 0) * 0xFFFF0000).astype(np.uint32)
            elif not any(word in name for word in ("_and", "_or", "_xor")):
                bits = np.ones_like(bits) * bits.any(-1, keepdims=True) * np.uint32(ALL_BITS)
            origins = np.maximum(inputs[0].origins, inputs[-1].origins).max(-1, keepdims=True) | COMPUTED
            lanes = bits.any(-1) if self.active is None else bits.any(-1) & self.active
            self._replace(active=lanes).store(Marked(bits, np.broadcast_to(origins, bits.shape)))


def global_bytes(access: Access) -> MarkedBytes | None:
    """None for what the runtime provides."""
    allocation = access.allocation
    if not (allocation and allocation.slots and access.offsets is not None):
        return None
    return MarkedBytes(allocation.marks, allocation.nbytes, access.offsets, access.active, access.size)


class LdsMarks:
    """Those of a batch. Its workgroups share one set of marks for as long as they all make the same accesses."""

    def __init__(self, batch: Batch, starts_unwritten: bool = True) -> None:
        self._groups, self._stride, self._rows = batch.shape[0], batch.lds.zeros + 16, 1
        self._marks = Marks((np.arange(self._stride) < batch.lds.nbytes) * np.uint8(255 * starts_unwritten))
        self._settled: set[Hashable] = set()

    def bytes_of(self, waves: Waves, access: Access, stored: Marked | None) -> MarkedBytes:
        """`stored` has the marks that the access is about to leave."""
        assert access.offsets is not None
        arrays = [access.offsets, *(stored or ()), *([] if access.active is None else [access.active])]
        if self._rows < self._groups and (len(waves.groups) < self._groups or max(map(len, arrays)) > 1):
            marks, self._rows = self._marks, self._groups
            marks.bits, marks.origins = (
                None if each is None else np.tile(each, self._rows) for each in (marks.bits, marks.origins)
            )
        if stored:
            self._settled.clear()
        rows = waves.groups[:, None, None] * self._stride if self._rows > 1 else 0
        return MarkedBytes(self._marks, self._rows * self._stride, access.offsets + rows, access.active, access.size)

    def identity(self, waves: Waves, access: Access) -> Hashable:
        """The same for accesses to the same bytes, or None if that is too costly to tell."""
        offsets, active = access.offsets, access.active
        if offsets is None or offsets.size > _REMEMBERED_LANES:
            return None
        lanes = None if active is None else (active.shape, active.tobytes())
        return waves.group_members, access.size, offsets.shape, offsets.tobytes(), lanes

    def is_settled(self, identity: Hashable) -> bool:
        """Whether these bytes are known to have no marks."""
        return identity in self._settled

    def settle(self, identity: Hashable) -> None:
        if identity is not None:
            self._settled.add(identity)
