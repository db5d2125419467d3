"""Lets a dry run skip the middle of a long loop, so that its cost does not grow with the tensors.

When the registers that a loop carries grow by the same amount in two periods of a few trips, and the same instructions
ran in both, the loop will go on so until one of its comparisons changes. The run jumps to just before that.
Where comparisons change all the time, as in a persistent kernel's division of its tiles, it samples the trips instead.
"""

import itertools
import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from rooflab.emulator.code import Block
from rooflab.emulator.counters import Tally
from rooflab.emulator.events import Observer
from rooflab.emulator.loop_flow import blocks_of, depths_after, follow, sources, written_irregularly
from rooflab.emulator.operands import Step
from rooflab.emulator.waves import ALL_BITS, KNOWN, MODE, UNKNOWN, WAITS, Waves

if TYPE_CHECKING:
    from rooflab.emulator.machine import Machine

# Short launches are run whole.
_WATCH_AFTER = 3000
# Several trips to a period let the index of a double or triple buffer come round.
_PERIODS = (1, 2, 3, 4, 6, 12)
# After this many instructions in one loop its trips are sampled, and after the second its registers are guessed at.
_SAMPLE_AFTER, _GUESS_AFTER = 8000, 30_000
_JUMPS = 4


class _Trip(NamedTuple):
    """The state at a loop's header, and the lengths of the logs."""

    registers: dict[int, np.ndarray]
    blocks: int
    comparisons: int
    tallied: int


@dataclass
class _Loop:
    """`began` is the run's count of instructions then. Skipped trips that are `owed` count as the next one does."""

    edge: int
    blocks: list[range]
    began: int
    trips: list[_Trip] = field(default_factory=list)
    done: int = 0
    owed: int = 0


# By register or pair: its value, and what a period adds to it, or None if that is not always the same.
_Growth = dict[tuple[int, ...], tuple[np.ndarray, np.ndarray] | None]


class Loops(Observer):
    def __init__(self, machine: "Machine", tally: Tally) -> None:
        assert machine.dry_run
        self.machine, self.tally, self.dry = machine, tally, machine.dry_run
        self._blocks: list[tuple[int, Block]] = []
        self._comparisons: list[tuple[int, tuple[int, np.ndarray]]] = []
        self._loops: dict[tuple[int, int], _Loop] = {}  # by waves and header
        self._shapes: dict[int, list[range]] = {}
        # A jump could pass over all the offsets that have wrapped to negative. One that at most doubles them cannot.
        self._may_wrap = any(allocation and allocation.nbytes >= 2**31 for _, allocation in machine.pointers)

    def block(self, waves: Waves, block: Block) -> None:
        self._blocks.append((waves.members, block))
        instructions = self.machine.code.instructions
        for (members, header), loop in list(self._loops.items()):
            if members & waves.members and instructions[block.start].loop_depth < instructions[header].loop_depth:
                del self._loops[members, header]
            elif (members, header) == (waves.members, block.start) and not self.dry.assumed_loops[loop.edge]:
                self._begin_trip(waves, loop)

    def compared(self, waves: Waves, step: Step) -> None:
        if self._loops:
            first, second = (read(waves) for read in step.compared)
            self._comparisons.append((waves.members, (step.index, np.subtract(first, second, dtype=np.float64))))

    def passed(self, waves: Waves, index: int, again: bool) -> None:
        """These waves are at a back edge, and all go round `again` or do not."""
        if again and self.dry.executed >= _WATCH_AFTER and not self.dry.assumed_loops[index]:
            if index not in self._shapes:
                self._shapes[index] = blocks_of(self.machine.program, index)
            blocks = self._shapes[index]
            self._loops.setdefault((waves.members, blocks[0].start), _Loop(index, blocks, self.dry.executed))

    def _begin_trip(self, waves: Waves, loop: _Loop) -> None:
        if loop.owed:
            self.tally.repeat(waves, loop.trips[-1].tallied, loop.owed)
            loop.trips, loop.owed = [], 0
        loop.trips.append(self._now(waves))
        period, times = (len(loop.trips) - 1) / 2, None
        if period >= 1 and self.dry.executed - loop.began > _SAMPLE_AFTER:
            times = self._sample(waves, loop)
        if not times and period in _PERIODS:
            times = self._skip(waves, loop, int(period))
            times = times and times * int(period)
        if times is not None or period == _PERIODS[-1]:
            loop.trips, loop.done = [self._now(waves)], loop.done + (times or 0) + len(loop.trips) - 1

    def _now(self, waves: Waves) -> _Trip:
        return _Trip(dict(waves.registers), len(self._blocks) - 1, len(self._comparisons), len(self.tally.log))

    def _between(self, waves: Waves, trips: list[_Trip]) -> tuple[list[Step], list[list], float]:
        """The second period's steps, each period's comparisons, and how many more will be the same, if any is known."""
        spans = list(itertools.pairwise(trips))
        paths = [_theirs(waves, self._blocks[a.blocks : b.blocks]) for a, b in spans]
        compared = [_theirs(waves, self._comparisons[a.comparisons : b.comparisons]) for a, b in spans]
        times = math.inf
        if paths[0] == paths[1] and len(compared[0]) == len(compared[1]):
            times = min((_periods_before_change(a, b) for (_, a), (_, b) in zip(*compared, strict=True)), default=times)
        return [step for block in paths[1] for step in block.steps], compared, times

    def _skip(self, waves: Waves, loop: _Loop, period: int) -> int | None:
        """How many periods were skipped; None if this is not the loop's period."""
        trips = loop.trips[::period]
        steps, _, times = self._between(waves, trips)
        if times == math.inf:
            return None
        if times < 1:
            return None if any(step.name.startswith("s_cselect") for step in steps) else 0
        growth, bent = _growth(trips, steps, is_steady=True)
        if lost := {key for keys, grown in growth.items() for key in keys if grown is None or key in bent}:
            if period != _PERIODS[-1]:
                return None
            if not lost.isdisjoint(sources(steps * 2, _steers)[0]):
                if self.dry.executed - loop.began < _GUESS_AFTER:
                    return None
                reason = "this loop's trips were skipped, and what they compute was assumed to be as unknown as data"
                self.machine.leave_unchecked(loop.edge, "sampled", reason)
        times = int(min(times, max(loop.done // period, 4)) if self._may_wrap else times)
        _advance(waves, growth, lost, times)
        self.tally.repeat(waves, trips[1].tallied, times)
        return times

    def _trips_left(self, waves: Waves, loop: _Loop, steps: list[Step], earlier: dict, later: dict) -> float:
        """By the comparisons that decide whether the loop ends."""
        program = self.machine.program
        depth = program.instructions[loop.edge].loop_depth

        def leaves(step: Step) -> bool:
            return "cbranch" in step.name and min(depths_after(program, step.index)) < depth

        deciding = sources(steps * 2, leaves, past_comparisons=False)[1]
        pairs = [(earlier[n], later[n]) for n in deciding if n in earlier and n in later]
        fitting = ((a, b) for a, b in pairs if {len(a), len(b)} <= {1, len(waves.groups)})
        return min(itertools.starmap(_periods_before_change, fitting), default=math.inf)

    def _sample(self, waves: Waves, loop: _Loop) -> int | None:
        """Jumps part of the way to the end. Half the skipped trips count as the one before, and half as the next."""
        machine, index, trips = self.machine, loop.edge, loop.trips[-3:]
        steps, compared, steady = self._between(waves, trips)
        left = self._trips_left(waves, loop, steps, *map(dict, compared))
        if not 1 <= left < math.inf or left / 16 <= steady < math.inf or left + loop.done < 16:
            return None
        (growth, bent), needed = _growth(trips, steps, is_steady=False), sources(steps * 2, _steers)[0]
        uneven = {key for keys, grown in growth.items() for key in keys if grown is None}
        irregular = written_irregularly(machine.code, loop.blocks, {step.index for step in steps})
        doubtful = (bent | irregular) & {key for keys in growth for key in keys}
        if uneven & needed or (doubtful & needed and self.dry.executed - loop.began < _GUESS_AFTER):
            return None
        if doubtful & needed:
            self.dry.assume(index, "this loop was assumed to go on as it began")
        machine.leave_unchecked(
            index, "sampled", "this loop's trips were sampled, and the others were assumed to be like them"
        )
        times = math.ceil(min(left, (loop.done + left) / (_JUMPS * (1 + self._may_wrap))))
        _advance(waves, growth, uneven | (doubtful - needed), times)
        self.tally.repeat(waves, trips[1].tallied, times - times // 2)
        loop.owed = times // 2
        return times


def _steers(step: Step) -> bool:
    return step.unit in ("memory", "lds") or "cbranch" in step.name


def _growth(trips: list[_Trip], steps: list[Step], is_steady: bool) -> tuple[_Growth, set[int]]:
    """Of the known registers that a period carries and changes, and those that are not linear by their instructions."""
    last = trips[-1].registers
    values = {
        key: [trip.registers.get(key, value) for trip in trips]
        for key, value in last.items()
        if key >= 0 and key not in (MODE, WAITS) and last.get(~key, KNOWN) is not UNKNOWN
    }
    changing = {key for key, (a, b, c) in values.items() if not (a is b is c or ((a == b) & (b == c)).all())}
    carried, bent, pairs = follow(steps, changing, is_steady)
    growth: _Growth = {}
    for keys in [*pairs, *((key,) for key in carried.difference(*pairs))]:
        if (changing.intersection(keys) or not is_steady) and all(key in values for key in keys):
            a, b, c = (_joined([values[key][n] for key in keys]) for n in range(3))
            growth[keys] = (c, c - b) if (c - b == b - a).all() else None
    return growth, bent


def _advance(waves: Waves, growth: _Growth, lost: set[int], times: int) -> None:
    for keys, grown in growth.items():
        for n, key in enumerate(keys):
            if grown is None or not lost.isdisjoint(keys):
                waves.registers[~key] = UNKNOWN
            else:
                value = grown[0] + grown[1] * np.array(times).astype(grown[1].dtype)
                waves.registers[key] = (value >> 32 * n & ALL_BITS).astype(np.uint32)


def _theirs(waves: Waves, log: list) -> list:
    return [what for members, what in log if members & waves.members]


def _joined(words: list[np.ndarray]) -> np.ndarray:
    return words[0] if len(words) == 1 else words[1].astype(np.uint64) << 32 | words[0]


def _periods_before_change(earlier: np.ndarray, later: np.ndarray) -> float:
    """One fewer than could be skipped, so that the trips round the change really run."""
    step = later - earlier
    if not step.any():
        return math.inf
    crossing = -later / step
    soonest = crossing.min(where=(step != 0) & (crossing >= 0), initial=math.inf)
    return soonest if soonest == math.inf else math.ceil(soonest) - 2
