"""Finds workgroups that store to the same address, among all those whose addresses a survey computes.

That is not yet a race: a lock may order them, or they may store one value. So they are then run with every check.
"""

from collections import defaultdict

import numpy as np

from rooflab.emulator.accesses import Access
from rooflab.emulator.machine import Observer, Waves
from rooflab.emulator.memory import Allocation, picked
from rooflab.emulator.registers import STALE, ZERO

# After the first number of addresses, only the first and last lane of each workgroup's store are kept. After the
# second number, none are.
_EVERY_LANE, _MOST_ADDRESSES = 2**20, 2**22


class Collisions(Observer):
    """One observer for all the passes of a survey."""

    def __init__(self) -> None:
        self._stores: dict[Allocation, list[np.ndarray]] = defaultdict(list)
        self._count = 0

    def access(self, waves: Waves, access: Access) -> None:
        if access.kind != "write" or not access.allocation or access.offsets is None or self._count > _MOST_ADDRESSES:
            return
        if waves.registers[STALE] is not ZERO:
            return
        assert waves.machine.workgroups is not None
        offsets, ids = picked(access.active, access.offsets, waves.machine.workgroups[waves.groups, None, None])
        if self._count > _EVERY_LANE:
            is_end = (np.diff(ids, prepend=-1) != 0) | (np.diff(ids, append=-1) != 0)
            offsets, ids = offsets[is_end], ids[is_end]
        self._stores[access.allocation].append(np.stack([offsets, ids]))
        self._count += len(ids)

    def workgroups(self) -> np.ndarray:
        """For each allocation, the first and the last pair that collide in it."""
        found = set()
        for stores in self._stores.values():
            offsets, ids = np.concatenate(stores, 1)
            order = np.argsort(offsets, kind="stable")
            offsets, ids = offsets[order], ids[order]
            at = np.flatnonzero((offsets[1:] == offsets[:-1]) & (ids[1:] != ids[:-1]))
            found |= {ids[each + second] for each in (*at[:1], *at[-1:]) for second in (0, 1)}
        return np.array(sorted(found), np.int64)
