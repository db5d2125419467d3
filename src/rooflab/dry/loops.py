"""Lets a dry run skip the middle of a long loop, so that its cost does not grow with the inputs.

A *period* is one iteration or a few, after which the loop's behaviour repeats. Suppose that two periods in a row ran
the same instructions, and added the same amount to each register that the loop carries. The loop will then go on in
that way until one of its comparisons changes its result. So each workgroup makes a *jump*: its registers are advanced
to just before that change, and the skipped iterations are counted as copies of the last period.

Where comparisons change all the time, as when a persistent kernel divides up its tiles, no jump is exact. The loop is
then *sampled*: it runs a few iterations at several points along its way.
"""

import math
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from rooflab.checks.counters import Tally
from rooflab.checks.findings import Doubt
from rooflab.checks.stops import NEVER_ENDS
from rooflab.dry.budget import LANES_A_STEP
from rooflab.dry.guesses import Guesses
from rooflab.dry.iterations import Comparison, Iteration, Periods, TableRead, advance
from rooflab.dry.loop_flow import (
    Loaded,
    branches_irregularly,
    loaded_values,
    recurrent,
    sources,
    steers,
    written_irregularly,
)
from rooflab.dry.tables import PREFETCH, Tables
from rooflab.emulator.accesses import Access
from rooflab.emulator.code import Block, Step
from rooflab.emulator.dataflow import is_conditional, writes_exec
from rooflab.emulator.machine import Observer, Waves
from rooflab.emulator.registers import STALE, ZERO, collapse
from rooflab.isa.control_flow import Loop

# A pass with every check makes no jump until it has executed this many instructions, so short launches run whole.
_SKIP_AFTER = 3000
# The iterations in a period. It takes several for the index of a double or triple buffer to repeat.
_PERIODS = (1, 2, 3, 4, 6, 12)
# A loop is sampled after the first number of instructions. After the second, a jump is made even if it leaves
# registers that addresses depend on unknown or estimated.
_SAMPLE_AFTER, _GUESS_AFTER = 8000, 30_000
# Where loaded values decide what a loop does, it is run whole if that costs less than this, and less than half of the
# remaining budget.
_WHOLE_IF_LOADED = 250_000 * LANES_A_STEP
# If a loop has a branch that is rarely taken, this much work goes into running its last iterations.
_TAIL_WORK = 150_000 * LANES_A_STEP
# A sampled loop is crossed in this many jumps, or in the second number if loaded values decide what it does.
_JUMPS, _JUMPS_IF_LOADED = 4, 16


class _Jump(NamedTuple):
    """Skips `times` periods, a number for each workgroup of the batch. A period has `period` iterations.

    The registers in `lost` are unknown afterwards. A jump that samples is not exact: half of its skipped iterations are
    counted as copies of the one before the jump, and half as copies of the one after it.
    """

    period: int
    times: np.ndarray
    is_exact: bool
    lost: set[int]
    loaded: Loaded


@dataclass(eq=False)
class _Visit:
    """One execution of a loop by some waves, from their entry to their exit."""

    loop: Loop
    members: int
    group_members: int
    done: np.ndarray  # each workgroup's iterations so far, skipped ones included
    hold: np.ndarray  # the iteration before which each workgroup may not jump
    spent_before: int  # the pass's work before the loop
    arrivals: int = 0  # the iterations that really ran
    began: int = 0  # the pass's count of instructions when a jump was first considered
    watched: int = 0  # the iterations since the search for a period last started
    tail: int = 0  # iterations that must run before the next jump
    owed: np.ndarray | None = None  # skipped iterations, to be counted as copies of the next one that runs
    history: deque[Iteration] = field(default_factory=lambda: deque(maxlen=2 * _PERIODS[-1] + 1))
    tables: Tables = field(default_factory=Tables)
    # By iteration: jumps that other waves of these workgroups have made. These waves must make the same ones, so that
    # all meet at the same barriers.
    to_copy: dict[int, _Jump] = field(default_factory=dict)


class Loops(Observer):
    """Watches a pass's loops and makes the jumps. It is an Observer, but unlike a check it changes registers.

    Once a loop is certain never to end, `endless` is the index of its branch.
    """

    def __init__(self, guesses: Guesses, tally: Tally, keeps_lost_bits: bool) -> None:
        self._guesses, self._budget, self._reporter, self._tally = guesses, guesses.budget, guesses.reporter, tally
        self._machine, self._flow, self._keeps_lost_bits = tally.machine, tally.machine.code.flow, keeps_lost_bits
        self.endless: int | None = None
        self._visits: list[_Visit] = []
        self._skip_after = _SKIP_AFTER if self._budget.scope == "all" else 0
        # A long jump could skip every iteration whose 32-bit offset has wrapped to negative. So where buffers are large
        # enough for that, a jump may at most double the iterations done.
        self._may_wrap = any(allocation and allocation.nbytes >= 2**31 for _, allocation in self._machine.pointers)
        self._stale_loop: int | None = None

    def block(self, waves: Waves, block: Block) -> None:
        for visit in [each for each in self._visits if block.start in each.loop.exits]:
            visit.members &= ~waves.members
            if not visit.members:
                self._visits.remove(visit)
        if loop := self._flow.loops.get(block.start):
            self._begin_iteration(waves, self._visit(waves, loop))
        for visit in self._around(waves):
            visit.history[-1].path.append((waves.subset, block))

    def compared(self, waves: Waves, step: Step) -> None:
        if visits := self._around(waves):
            comparison = Comparison(waves.subset, step.index, *(read(waves) for read in step.compared))
            for visit in visits:
                visit.history[-1].comparisons.append(comparison)

    def access(self, waves: Waves, access: Access) -> None:
        allocation = access.allocation
        if access.kind == "read" and allocation and allocation.slots and self._machine.contents(allocation) is not None:
            for visit in self._around(waves):
                visit.history[-1].reads.append(read := TableRead(waves.subset, access))
                visit.tables.saw(read, visit.done)

    def _around(self, waves: Waves) -> list[_Visit]:
        return [visit for visit in self._visits if visit.members & waves.members and visit.history]

    def _visit(self, waves: Waves, loop: Loop) -> _Visit:
        """The visit of these waves. It continues when some of its waves have left the loop."""
        theirs = [each for each in self._visits if each.loop is loop and each.members & waves.members]
        if theirs and not waves.members & ~theirs[0].members:
            theirs[0].members = waves.members
            return theirs[0]
        done, hold = np.zeros((2, waves.batch.shape[0]), np.int64)
        visit = _Visit(loop, waves.members, waves.group_members, done, hold, self._budget.spent)
        self._visits = [*(each for each in self._visits if each not in theirs), visit]
        return visit

    def _begin_iteration(self, waves: Waves, visit: _Visit) -> None:
        visit.arrivals += 1
        visit.done[waves.groups] += 1
        if (stale := waves.registers[STALE]) is not ZERO and visit.loop.header == self._stale_loop:
            waves.registers[STALE] = np.maximum(stale, 1) - 1 if stale.max() > 1 else ZERO
        if visit.arrivals == 1 or visit.loop in self._guesses.loops:
            return
        if visit.owed is not None:
            self._tally.repeat(waves, visit.history[-1].tallied, visit.owed)
            visit.owed, visit.watched = None, 0
        visit.history.append(self._now(waves))
        partners = [
            each
            for each in self._visits
            if each is not visit and each.loop is visit.loop and each.group_members & waves.group_members
        ]
        if jump := visit.to_copy.pop(visit.arrivals, None):
            if len(visit.history) > 2 * jump.period:
                self._jump(waves, visit, Periods(waves, visit.history, jump.period, jump.is_exact), jump)
            return
        if visit.tail:
            visit.tail -= 1
            visit.watched = 0
            return
        is_ahead = all(each.arrivals < visit.arrivals for each in partners)
        if is_ahead and self._budget.executed >= self._skip_after and (jump := self._try_to_jump(waves, visit)):
            for each in partners:
                each.to_copy[visit.arrivals] = jump
        for each in partners:
            each.tail = max(each.tail, visit.tail)

    def _now(self, waves: Waves) -> Iteration:
        return Iteration(waves.subset, waves.snapshot(), len(self._tally.log))

    def _try_to_jump(self, waves: Waves, visit: _Visit) -> _Jump | None:
        """Tries each length of period once two such periods have been watched. A loop that drags on is sampled."""
        visit.began, visit.watched = visit.began or self._budget.executed, visit.watched + 1
        length, jump = (visit.watched - 1) / 2, None
        is_long = (
            self._budget.executed - visit.began > _SAMPLE_AFTER or self._spent_in(visit) > self._budget.allowed / 8
        )
        if length >= 1 and is_long:
            jump = self._sample(visit, periods := Periods(waves, visit.history, 1, only_usual=False))
        if not jump and length in _PERIODS:
            jump = self._skip(visit, periods := Periods(waves, visit.history, int(length), only_usual=True))
        if jump or length == _PERIODS[-1]:
            visit.watched = 1
        if not jump or not jump.times.any():
            return None
        self._jump(waves, visit, periods, jump)
        return jump

    def _spent_in(self, visit: _Visit) -> int:
        return self._budget.spent - visit.spent_before

    def _is_affordable(self, visit: _Visit, iterations: float) -> bool:
        work = self._spent_in(visit) * iterations / visit.arrivals
        return work < min(_WHOLE_IF_LOADED - self._spent_in(visit), (self._budget.allowed - self._budget.spent) / 2)

    def _affordable_tail(self, visit: _Visit) -> int:
        """How many iterations before a change can be run instead of skipped."""
        work = min(_TAIL_WORK, (self._budget.allowed - self._budget.spent) / 4) * (self._budget.scope == "all")
        return int(work * visit.arrivals / self._spent_in(visit))

    def _steps(self, periods: Periods) -> tuple[Step, ...]:
        """The last period's steps that matter in this pass. It charges the budget for their analysis."""
        steps = tuple(step for step in periods.steps if self._budget.executes(step) or step.check or not step.writes)
        self._budget.on_steps += LANES_A_STEP * len(steps)  # Examining them takes about as long as executing them.
        return steps

    def _needed(self, steps: tuple[Step, ...], loaded: Loaded) -> set[int]:
        """The registers that addresses and branches depend on, without loaded data that is only stored to LDS."""
        needed = sources(steps * 2, steers)[0]
        if loaded.accumulated:
            addressing = [step for step in steps if step.index in self._budget.dataflow.addressing or step.check]
            needed -= loaded.accumulated - sources(addressing * 2, steers)[0]
        return needed

    def _skip(self, visit: _Visit, periods: Periods) -> _Jump | None:
        """An exact jump over the coming periods that will behave like the last one. It may skip 0 of them.

        None means that this length of period does not fit the loop, so a longer one should be tried.
        """
        if not periods.are_alike:
            return None
        steps, changing = self._steps(periods), periods.changing()
        loaded = loaded_values(steps, changing, periods.known_loads, visit.loop, self._budget.dataflow)
        times = periods.steady_for(loaded.comparisons)
        if (times == math.inf).any():
            self._stop_if_endless(visit, periods, steps)
            if times[times < math.inf].max(initial=0) < 1:
                return None
            times[times == math.inf] = 0
        if loaded.decide_work:
            return None
        if times.max() < 1:
            is_rotating = any(step.name.startswith("s_cselect") for step in periods.steps)
            return None if is_rotating else _Jump(periods.length, np.zeros(1), True, set(), loaded)
        growth, bent = periods.growth(steps, changing, is_steady=True)
        uneven = {key for keys, grown in growth.items() for key in keys if grown is None or key in bent}
        uneven -= loaded.prefetched
        if uneven and (loaded.walks or periods.length == _PERIODS[-1]):
            # A register that is recomputed from others a few iterations before its use is right again soon after a
            # jump. So it is treated like a prefetched value.
            ahead = uneven - recurrent(steps, uneven, periods.known_loads)
            loaded = loaded._replace(
                prefetched=loaded.prefetched | ahead, is_pipelined=loaded.is_pipelined or bool(ahead)
            )
        lost = uneven - loaded.prefetched | loaded.accumulated
        if lost - loaded.accumulated and periods.length != _PERIODS[-1]:
            return None
        if lost and not lost.isdisjoint(self._needed(steps, loaded)):
            if self._budget.executed - visit.began < _GUESS_AFTER:
                return None
            self._sampled(visit, "this loop's iterations were skipped, and what they compute is unknown")
        not_run = set(self._flow.instructions_of(visit.loop)).difference(step.index for step in periods.steps)
        if not_run & self._budget.dataflow.accesses_and_calls and branches_irregularly(steps, changing):
            # An address under such a branch is usually at its extreme when the branch is last taken.
            tail = self._affordable_tail(visit) // periods.length
            if times.max() > tail:
                self._sampled(visit, "this loop's iterations were skipped, though a branch may go another way in some")
            times, visit.tail = np.maximum(times - tail, 0), (tail + 1) * periods.length * bool(tail)
        most = np.maximum(visit.done[periods.waves.groups] // periods.length, 4) if self._may_wrap else times
        return _Jump(periods.length, self._limited(visit, periods, loaded, times, most), True, lost, loaded)

    def _sample(self, visit: _Visit, periods: Periods) -> _Jump | None:
        """An inexact jump over part of the remaining iterations, or None if it would make addresses unknown."""
        steps, changing, done = self._steps(periods), periods.changing(), visit.done[periods.waves.groups]
        loaded = loaded_values(steps, changing, periods.known_loads, visit.loop, self._budget.dataflow)

        def leaves(step: Step) -> bool:
            return is_conditional(step) and not visit.loop.exits.isdisjoint(
                self._machine.code.kernel.successors(step.index)
            )

        deciding = {step.index for step in sources(steps * 2, leaves, past_comparisons=False)[1] if step.compared}
        left = periods.left_by(deciding - loaded.comparisons)
        steady = math.inf if loaded.decide_work else periods.steady_for(loaded.comparisons)
        left[(left == math.inf) | (left + done < 16) | ((left / 16 <= steady) & (steady < math.inf))] = 0
        if left.max() < 1 or (loaded.decide_work and self._is_affordable(visit, left.max())):
            return None
        (growth, bent), needed = periods.growth(steps, changing, is_steady=False), self._needed(steps, loaded)
        uneven = {key for keys, grown in growth.items() for key in keys if grown is None} | loaded.accumulated
        irregular = written_irregularly(self._budget.dataflow, visit.loop, {step.index for step in periods.steps})
        doubtful = (bent | irregular) & {key for keys in growth for key in keys}
        uneven, doubtful = uneven - loaded.prefetched, doubtful - loaded.prefetched
        if uneven & needed or (doubtful & needed and self._budget.executed - visit.began < _GUESS_AFTER):
            return None
        if doubtful & needed:
            self._guesses.doubt_the_rest(periods.waves)
        self._sampled(visit, "this loop's iterations were sampled, and the others were taken to be like them")
        jumps = (_JUMPS_IF_LOADED if loaded.decide_work else _JUMPS) * (1 + self._may_wrap)
        times = self._limited(visit, periods, loaded, left, np.ceil((done + left) / jumps))
        return _Jump(1, times, False, uneven | (doubtful - needed), loaded)

    def _limited(
        self, visit: _Visit, periods: Periods, loaded: Loaded, free: np.ndarray, most: np.ndarray
    ) -> np.ndarray:
        """How many periods each workgroup of the batch skips, of the `free` ones that it could, and at most `most`.

        A jump ends early enough to run the iterations that load a table's largest and smallest entries.
        """
        groups, length = periods.waves.groups, periods.length
        ahead, times = np.zeros((2, len(visit.done)), np.int64)
        # Entries that were loaded ahead are stale after a jump, and must be fresh again where it matters.
        refresh = PREFETCH * loaded.is_pipelined
        ahead[groups] = np.maximum(free - math.ceil(refresh / length), 0)
        times[groups] = np.minimum(ahead[groups], most)
        times[visit.done < visit.hold] = 0
        if walks := [read for read in periods.reads if read.access.instruction in loaded.walks]:
            times = np.minimum(times, np.maximum(visit.tables.observed(walks, visit.done) // length, 1))
            for stop in visit.tables.stops(periods.waves, walks, visit.done, ahead * length):
                if (allowed := (stop.soonest - refresh) // length) <= times[stop.group]:
                    visit.tables.accept(stop)
                    times[stop.group] = max(allowed, 0)
                    visit.hold[stop.group] = max(visit.hold[stop.group], visit.done[stop.group] + stop.latest)
        return times

    def _jump(self, waves: Waves, visit: _Visit, periods: Periods, jump: _Jump) -> None:
        growth, _ = periods.growth(self._steps(periods), periods.changing(), jump.is_exact)
        kept = {keys: grown for keys, grown in growth.items() if jump.loaded.prefetched.isdisjoint(keys)}
        times = np.zeros_like(jump.times)
        times[waves.groups] = jump.times[waves.groups]
        advance(waves, kept, jump.lost, times[waves.groups], self._keeps_lost_bits)
        if jump.loaded.is_pipelined:
            refreshing = np.where(times[waves.groups] > 0, PREFETCH, 0).astype(np.uint32)[:, None, None]
            waves.registers[STALE] = np.maximum(waves.registers[STALE], collapse(refreshing))
            self._stale_loop = visit.loop.header
        visit.owed = None if jump.is_exact else times // 2
        self._tally.repeat(waves, periods.tallied, times if visit.owed is None else times - visit.owed)
        visit.done += times * jump.period
        visit.history.clear()
        for outer in self._around(waves):
            outer.history[-1].path.append((waves.subset, times[waves.groups].tobytes()))
        visit.history.append(self._now(waves))

    def _sampled(self, visit: _Visit, reason: str) -> None:
        self._reporter.leave_unchecked(self._flow.last_branch(visit.loop), "sampled", reason)

    def _stop_if_endless(self, visit: _Visit, periods: Periods, steps: tuple[Step, ...]) -> None:
        """Stops the pass if the loop's branches depend only on known registers, and a period changed none of them."""
        needed, deciding = sources(steps * 2, lambda step: is_conditional(step) and step.name != "s_cbranch_execz")
        if any(step.unit != "scalar" or "exec" in step.name for step in deciding):
            needed, deciding = sources(steps * 2, lambda step: is_conditional(step) or writes_exec(step))
        is_loaded = any(step.unit in ("memory", "lds") for step in deciding)
        if is_loaded or periods.waves.unknown(list(needed)) or self._guesses.any_in(visit.loop):
            return
        is_stuck = np.ones(len(periods.waves.groups), bool)
        for key in needed:
            _, before, now = periods.values(key)
            is_stuck &= (before == now).all((1, 2))
        if is_stuck.any() and len(periods.waves.waves) == periods.waves.batch.shape[1]:
            index = self._flow.last_branch(visit.loop)
            self.endless = index if self._reporter.doubt == Doubt.NONE else None
            self._budget.stop(index, NEVER_ENDS)
