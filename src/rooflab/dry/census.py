"""Exactly which bytes a launch reads and writes, from the addresses of all its workgroups."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from rooflab.checks.front_end import FrontEnd
from rooflab.dry import sampling
from rooflab.dry.dry_pass import DryPass
from rooflab.emulator.accesses import Access
from rooflab.emulator.machine import Observer, Setup, Waves
from rooflab.emulator.memory import SLOT_BITS, Allocation, picked
from rooflab.emulator.sparse import zeros

_LANES_A_BATCH, _FLAGS_AT_ONCE = 2**17, 2**24

_ReadOrWrite = tuple[Allocation, bool]
"""An allocation, and whether it is written."""


class Touched(NamedTuple):
    """The reads or the writes of the allocation with this `number`. Each row of `runs` is a first byte and an end."""

    number: int
    nbytes: int
    writes: bool
    runs: np.ndarray


class Census(NamedTuple):
    """Of one call. An atomic counts as a write."""

    touched: tuple[Touched, ...]

    def renumbered(self, numbers: Mapping[int, int]) -> "Census":
        """The same call on other allocations."""
        return Census(tuple(each._replace(number=numbers.get(each.number, each.number)) for each in self.touched))


def joined(runs: Iterable[np.ndarray]) -> np.ndarray:
    """The union, in order."""
    starts, ends = np.sort(np.concatenate([np.zeros((0, 2), np.int64), *runs]), axis=0).T
    gaps = np.flatnonzero(starts[1:] > ends[:-1])
    return np.stack([np.concatenate([starts[:1], starts[gaps + 1]]), np.concatenate([ends[gaps], ends[-1:]])], axis=1)


def length(runs: np.ndarray) -> int:
    return int((runs[:, 1] - runs[:, 0]).sum())


class _Flags(Observer):
    """Keeps a flag for each aligned unit of bytes. An access takes the largest unit that fits it, to keep them few."""

    def __init__(self) -> None:
        self.flags: dict[_ReadOrWrite, dict[int, np.ndarray]] = defaultdict(dict)
        self.in_loops: set[_ReadOrWrite] = set()
        self.unknown: set[bool] = set()  # whether there were reads, and writes, with unknown addresses

    def access(self, waves: Waves, access: Access) -> None:
        writes, allocation = access.kind != "read", access.allocation
        if allocation is None or access.offsets is None:
            self.unknown.add(writes)
        elif allocation.slots:
            # A scalar load may have been widened, but most are not: its slack is usually data that the kernel uses.
            size = access.size if access.scalar else access.size - access.slack
            offsets = picked(access.active, access.offsets)[0]
            if len(offsets) and (offsets.min() < 0 or offsets.max() >= allocation.nbytes):
                offsets = offsets[(offsets >= 0) & (offsets < allocation.nbytes)]
            bits = int(np.bitwise_or.reduce(offsets)) | size
            unit, by_unit = bits & -bits, self.flags[allocation, writes]
            if unit not in by_unit:
                by_unit[unit] = zeros((allocation.nbytes + 64) // unit, bool)
            firsts = offsets >> (unit.bit_length() - 1)
            for part in range(size // unit):
                by_unit[unit][part:][firsts] = True
            if waves.machine.code.flow.depth(access.instruction):
                self.in_loops.add((allocation, writes))

    def runs(self, use: _ReadOrWrite) -> np.ndarray:
        found = []
        for unit, flags in self.flags[use].items():
            for first in range(0, len(flags), _FLAGS_AT_ONCE):
                edges = np.flatnonzero(np.diff(flags[first : first + _FLAGS_AT_ONCE], prepend=False, append=False))
                found.append((first + edges.reshape(-1, 2)) * unit)
        return joined(found).clip(max=use[0].nbytes)

    def have_loops_covered_all(self) -> bool:
        return bool(self.in_loops) and all(length(self.runs(use)) == use[0].nbytes for use in self.in_loops)


def take_census(setup: Setup, front_end: FrontEnd) -> Census:
    """Where addresses are unknown, each tensor that has no known access is taken to be the one, and to be used whole.

    Every iteration runs, until the tensors that loops use have been covered. That spares most of a matmul's.
    """
    size = max(1, _LANES_A_BATCH // (setup.waves * setup.code.architecture.wave_size))
    seen, skips_loops = _Flags(), False
    for count, ids in enumerate(sampling.spread(setup.dispatch.workgroups, size), 1):
        dry = DryPass(setup, front_end, ids, "addresses", allowed=math.inf)
        if skips_loops:
            dry.run(seen)
        else:
            dry.show(seen)
            skips_loops = count.bit_count() == 1 and seen.have_loops_covered_all()
    touched = [Touched(each.number, each.nbytes, writes, seen.runs((each, writes))) for each, writes in seen.flags]
    given = (setup.memory.slots.get(each.address >> SLOT_BITS) for each in setup.dispatch.pointers)
    for each in {*given} - {allocation for allocation, _ in seen.flags}:
        if each:
            touched += [Touched(each.number, each.nbytes, use, np.array([[0, each.nbytes]])) for use in seen.unknown]
    return Census(tuple(touched))
