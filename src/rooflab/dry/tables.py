"""Loops that walk through a table: a buffer of indices whose values are known, such as a block table.

An address grows or falls with the entry that it is computed from, so the largest and the smallest entry are the ones
that can lead out of bounds. A jump looks at the entries that it would skip, and stops short of those two.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rooflab.dry.iterations import TableRead
from rooflab.emulator.machine import Waves
from rooflab.emulator.memory import elements, picked
from rooflab.emulator.registers import narrowed

# A pipelined loop loads an entry up to this many iterations before it uses it.
PREFETCH = 4
# Looking ahead at more entries than this would cost more than a second jump.
_MOST_ENTRIES = 2**22


class Stop(NamedTuple):
    """An entry that must not be skipped. The workgroup `group` loads it `soonest` to `latest` iterations from now.

    `key` is the load's index, and 1 for the largest entry or -1 for the smallest. `value` is the entry times that sign.
    """

    key: tuple[int, int]
    value: float
    group: int
    soonest: float
    latest: float


class Tables:
    """The table loads of one execution of a loop: where each began, and the most extreme entries checked so far."""

    def __init__(self) -> None:
        self._first: dict[int, tuple[TableRead, np.ndarray]] = {}
        self._checked: dict[tuple[int, int], float] = {}

    def saw(self, read: TableRead, done: np.ndarray) -> None:
        """Remembers a load's first execution. `done` has each workgroup's iterations so far."""
        first = self._first.get(read.access.instruction)
        if first is None or read.who.members & ~first[0].who.members:
            self._first[read.access.instruction] = read, done.copy()

    def accept(self, stop: Stop) -> None:
        self._checked[stop.key] = stop.value

    def observed(self, reads: Sequence[TableRead], done: np.ndarray) -> np.ndarray:
        """For each workgroup, the iterations since these loads were first seen. Their strides are trusted that far."""
        return done - np.max([self._first[read.access.instruction][1] for read in reads], 0)

    def stops(self, waves: Waves, reads: Sequence[TableRead], done: np.ndarray, ahead: np.ndarray) -> list[Stop]:
        """The extreme entries in each workgroup's next `ahead` iterations, if they go beyond those already checked."""
        found = []
        for read in {each.access.instruction: each for each in reads}.values():
            found += self._stops_of(waves, read, done, ahead)
        return [stop for stop in found if stop.value > self._checked.get(stop.key, -math.inf)]

    def _stops_of(self, waves: Waves, read: TableRead, done: np.ndarray, ahead: np.ndarray) -> list[Stop]:
        (who, access), (first, began) = read, self._first[read.access.instruction]
        assert access.allocation and access.allocation.data is not None
        assert access.offsets is not None and first.access.offsets is not None
        groups, moved = who.groups[:, None, None], access.offsets - narrowed(first.access.offsets, first.who, who)
        # The read was made in the iteration before this one.
        slope = moved / np.maximum(done - 1 - began, 1)[groups]
        offsets, slope, counts, groups = picked(access.active, access.offsets, slope, ahead[groups], groups)
        # Where lanes read the same entry, only the one with the most iterations ahead is followed.
        order = np.flatnonzero((counts > 0) & (slope != 0))
        order = order[np.argsort(-counts[order], kind="stable")]
        order = order[np.unique(offsets[order], return_index=True)[1]]
        if not len(order):
            return []
        counts = np.minimum(counts[order], max(1, _MOST_ENTRIES // len(order))).astype(np.int64) + PREFETCH + 1
        lanes = np.repeat(order, counts)
        iterations = np.arange(len(lanes)) - np.repeat(np.cumsum(counts) - counts, counts) - PREFETCH

        pointer = waves.machine.pointer_to(access.allocation, int(offsets[0]))
        size = min(pointer.itemsize if pointer else access.size, access.size)
        entries = elements(access.allocation.data, size).view(f"i{size}")
        starts = offsets[lanes] + np.rint(slope[lanes] * iterations / size).astype(np.int64) * size
        values = entries[np.clip(starts[:, None] + np.arange(0, access.size, size), 0, len(entries) - 1)]
        stops = []
        for sign, at in ((1, values.argmax()), (-1, values.argmin())):
            row = at // values.shape[1]
            # If several iterations read one entry, it is less certain which of them reaches it first.
            margin = 2 * max(0.5, size / abs(slope[lanes[row]]))
            soonest, latest = iterations[row] - margin - 1, iterations[row] + margin + PREFETCH
            value = sign * float(values.flat[at])
            stops.append(Stop((access.instruction, sign), value, int(groups[lanes[row]]), soonest, latest))
        return stops
