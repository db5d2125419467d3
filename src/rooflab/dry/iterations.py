"""The record of a loop's last iterations, and what it shows: how registers grow, and when a comparison will change.

`loops.py` defines periods and jumps.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from rooflab.dry.loop_flow import follow
from rooflab.dry.wraps import advance_lost_bits
from rooflab.emulator.accesses import Access
from rooflab.emulator.code import Block, Step
from rooflab.emulator.machine import Waves
from rooflab.emulator.registers import ALL_BITS, KNOWN, UNKNOWN, ZERO, Subset, bitset, is_kernel_state, narrowed

_HASH_FACTOR = 1_000_003


class Comparison(NamedTuple):
    who: Subset
    instruction: int
    first: np.ndarray
    second: np.ndarray


class TableRead(NamedTuple):
    """A load from a buffer whose values are known."""

    who: Subset
    access: Access


@dataclass
class Iteration:
    """One iteration: the `registers` at the loop's header, and what the waves `who` did until they came back to it.

    `tallied` is the length of the tally's log at the header. `path` has the blocks that ran, and for each jump in an
    inner loop, how far it went.
    """

    who: Subset
    registers: dict[int, np.ndarray]
    tallied: int
    path: list[tuple[Subset, Block | bytes]] = field(default_factory=list)
    comparisons: list[Comparison] = field(default_factory=list)
    reads: list[TableRead] = field(default_factory=list)


# By register or pair: its value, and what a period adds to it, or None if that is not always the same.
Growth = dict[tuple[int, ...], tuple[np.ndarray, np.ndarray] | None]


class Periods:
    """The last two periods of `length` iterations each, for the waves that are still in the loop.

    With `only_usual`, workgroups that left the commonest path, such as those in their last iteration, are ignored and
    make no jump. None is ignored if fewer than half took that path.
    """

    def __init__(self, waves: Waves, history: Sequence[Iteration], length: int, only_usual: bool) -> None:
        self.waves, self.length = waves, length
        iterations = list(history)[-2 * length - 1 :]
        self._starts = iterations[::length]
        self.tallied = self._starts[1].tallied
        halves = iterations[:length], iterations[length:-1]
        self._included = _on_the_usual_path(waves, halves) if only_usual else np.ones(len(waves.groups), bool)
        chosen = np.zeros(waves.batch.shape, bool)
        chosen[waves.where] = self._included[:, None]
        members = bitset(chosen)
        paths = [[what for each in half for who, what in each.path if who.members & members] for half in halves]
        self._comparisons = [
            [one for each in half for one in each.comparisons if one.who.members & members] for half in halves
        ]
        self.reads = [one for each in halves[1] for one in each.reads if one.who.members & members]
        self.known_loads = frozenset(read.access.instruction for read in self.reads)
        self.steps = [step for block in paths[1] if isinstance(block, Block) for step in block.steps]
        self.are_alike = paths[0] == paths[1] and len(self._comparisons[0]) == len(self._comparisons[1])

    def steady_for(self, ignored: Collection[int]) -> np.ndarray:
        """For each workgroup, the number of further periods in which no comparison changes, but for those `ignored`."""
        pairs = zip(*self._comparisons, strict=True) if self.are_alike else ()
        return self._soonest([(a, b) for a, b in pairs if b.instruction not in ignored])

    def left_by(self, deciding: Collection[int]) -> np.ndarray:
        """For each workgroup, the number of further periods until one of the `deciding` comparisons changes."""
        earlier, later = ({each.instruction: each for each in half} for half in self._comparisons)
        return self._soonest([(earlier[n], later[n]) for n in deciding if n in earlier and n in later])

    def _soonest(self, pairs: Sequence[tuple[Comparison, Comparison]]) -> np.ndarray:
        periods = np.full(self.waves.batch.shape[0], math.inf)
        for earlier, later in pairs:
            both = later.who
            if later.who.members & ~earlier.who.members:
                periods[np.setdiff1d(later.who.groups, earlier.who.groups)] = 0
                groups, waves = (np.intersect1d(a, b) for a, b in zip(earlier.who[1:], later.who[1:], strict=True))
                both = Subset(earlier.who.members & later.who.members, groups, waves)
            if both.members:
                periods[both.groups] = np.minimum(periods[both.groups], _periods_before_change(earlier, later, both))
        return np.where(self._included, periods[self.waves.groups], 0)

    def values(self, key: int) -> list[np.ndarray]:
        """A register at the start of each period, and now."""
        return [narrowed(each.registers.get(key, ZERO), each.who, self.waves.subset) for each in self._starts]

    def changing(self) -> frozenset[int]:
        """The known registers that differ between the periods."""
        first, second, last = (each.registers for each in self._starts)
        written = (key for key, value in last.items() if not value is first.get(key) is second.get(key))
        known = [key for key in written if is_kernel_state(key) and last.get(~key, KNOWN) is not UNKNOWN]
        return frozenset(key for key in known if not _are_equal(*self.values(key)))

    def growth(self, steps: tuple[Step, ...], changing: frozenset[int], is_steady: bool) -> tuple[Growth, set[int]]:
        """What a period adds to each known register that it carries, and the registers that are not linear."""
        last = self._starts[-1].registers
        carried, bent, pairs = follow(steps, changing, is_steady)
        growth: Growth = {}
        for keys in [*pairs, *((key,) for key in carried.difference(*pairs))]:
            is_known = all(is_kernel_state(key) and last.get(~key, KNOWN) is not UNKNOWN for key in keys)
            if is_known and (changing.intersection(keys) or not is_steady):
                a, b, c = (_joined(words) for words in zip(*map(self.values, keys), strict=True))
                is_even = (c - b == b - a).all((1, 2)) | ~self._included
                growth[keys] = (c, c - b) if is_even.all() else None
        return growth, bent


def advance(waves: Waves, growth: Growth, lost: Collection[int], times: np.ndarray, keeps_lost_bits: bool) -> None:
    """Takes each workgroup its number of periods ahead. The registers that cannot be foreseen become unknown."""
    periods = (times if times.min() < times.max() else times[:1])[:, None, None]
    for keys, grown in growth.items():
        if grown is None or any(key in lost for key in keys):
            waves.registers.update((~key, UNKNOWN) for key in keys)
        elif grown[1].any():
            value, step = grown
            if keeps_lost_bits:
                advance_lost_bits(waves, keys[0], step, periods)
            value = value + step * periods.astype(step.dtype)
            for word, key in enumerate(keys):
                waves.registers[key] = (value >> 32 * word & ALL_BITS).astype(np.uint32)


def _on_the_usual_path(waves: Waves, halves: Sequence[Sequence[Iteration]]) -> np.ndarray:
    """For each workgroup, whether it took the commonest path in both periods. True for all, if under half did."""
    hashes, numbers = np.zeros((2, waves.batch.shape[0]), np.int64), dict[Block | bytes, int]()
    for row, half in zip(hashes, halves, strict=True):
        for who, what in (entry for each in half for entry in each.path):
            if who.members & waves.members:
                row[who.groups] = row[who.groups] * _HASH_FACTOR + numbers.setdefault(what, len(numbers) + 1)
    earlier, later = hashes[:, waves.groups]
    values, counts = np.unique(later, return_counts=True)
    usual = (earlier == later) & (later == values[counts.argmax()])
    return usual | (2 * usual.sum() < len(usual))


def _are_equal(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> bool:
    return bool(((a == b) & (b == c)).all())


def _joined(words: Sequence[np.ndarray]) -> np.ndarray:
    return words[0] if len(words) == 1 else words[1].astype(np.uint64) << 32 | words[0]


def _periods_before_change(earlier: Comparison, later: Comparison, who: Subset) -> np.ndarray:
    """For each workgroup, how many periods to skip before this comparison changes its result.

    The difference of its two sides is extrapolated to where it crosses zero. The count is one fewer than could be
    skipped, so that the iterations on both sides of the change really run.
    """
    if earlier.first is later.first and earlier.second is later.second:
        return np.full(1, math.inf)
    before, difference = (
        narrowed(np.subtract(each.first, each.second, dtype=np.float64), each.who, who) for each in (earlier, later)
    )
    step = difference - before
    crossing = -difference / step
    return np.ceil(crossing.min((1, 2), where=(step != 0) & (crossing >= 0), initial=math.inf)) - 2
