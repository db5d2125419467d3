"""LDS: the memory that each workgroup has to itself."""

import numpy as np

from rooflab.emulator.accesses import Access
from rooflab.emulator.memory import gather, scatter
from rooflab.emulator.registers import ALL_BITS, KNOWN, UNKNOWN


class Lds:
    """The LDS of a batch of workgroups. In its methods, `groups` are those that make the access, which is in range.

    In a dry run, `unknown` marks the bytes that depend on loaded data. It is None while all do.
    """

    def __init__(self, groups: int, nbytes: int, dry: bool) -> None:
        self.nbytes, self.dry = nbytes, dry
        # After each workgroup's bytes come sixteen zeros, which is what a read out of range gives.
        self.zeros = -(-nbytes // 16) * 16
        self._stride = self.zeros + 16
        self.data = np.zeros(groups * self._stride, np.uint8)
        self.unknown: np.ndarray | None = None

    def forget(self) -> None:
        self.unknown = None

    def positions(self, groups: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        """Where these workgroups' offsets lie in `data`."""
        return groups[:, None, None] * self._stride + offsets

    def read(self, groups: np.ndarray, access: Access) -> tuple[np.ndarray | None, np.ndarray]:
        """The dwords, or None if all are unknown; and the marks of the lanes whose dwords are unknown."""
        if access.offsets is None or (self.dry and self.unknown is None):
            return None, UNKNOWN
        positions, unknown = self.positions(groups, access.offsets), KNOWN
        if self.unknown is not None:
            lanes = gather(self.unknown, positions, access.size).any(-1)
            if lanes.all():
                return None, UNKNOWN
            unknown = np.multiply(lanes, ALL_BITS, dtype=np.uint32)
        return gather(self.data, positions, access.size), unknown

    def write(self, groups: np.ndarray, access: Access) -> None:
        if access.offsets is None:
            self.forget()
        elif access.data is not None or self.unknown is not None:
            positions = self.positions(groups, access.offsets)
            if access.data is not None:
                scatter(self.data, positions, access.data, access.size, access.active)
            if self.dry:
                self.unknown = np.ones_like(self.data) if self.unknown is None else self.unknown
                marks = np.full((1, 1, 1, -(-access.size // 4)), 0x01010101 * (access.data is None), np.uint32)
                scatter(self.unknown, positions, marks, access.size, access.active)
