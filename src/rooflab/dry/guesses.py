"""Which way a branch or a mask goes when it depends on unknown values, and what is in doubt until its paths rejoin."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from rooflab.checks.findings import Doubt
from rooflab.checks.trace import Guess
from rooflab.dry.budget import Budget
from rooflab.dry.coverage import Coverage, GuessSides
from rooflab.dry.regions import Region
from rooflab.dry.rejoining import forget_results
from rooflab.emulator.code import Block, Step
from rooflab.emulator.dataflow import writes_exec
from rooflab.emulator.machine import Observer, Waves
from rooflab.emulator.registers import UNKNOWN, VGPR, Subset
from rooflab.isa.control_flow import ControlFlow, Loop

ASSUMED_ITERATIONS = 8
# How many blocks ahead to look for where a side of a branch leads.
_LOOK_AHEAD = 4
# What a guess costs the budget, for saving the registers and comparing them afterwards.
_WORK_A_GUESS = 300_000


@dataclass(eq=False)
class _OpenGuess:
    """A guess whose paths have not yet rejoined for the waves in `members`.

    `who` are the waves that made the guess, and `registers` is what they held at that time.
    """

    region: Region
    members: int
    doubt: Doubt
    who: Subset
    registers: dict[int, np.ndarray]


class Guesses(Observer):
    """Chooses a side wherever a branch or a mask is unknown, and sets the reporter's `doubt` until the paths rejoin.

    `unknowns.py` fills two sets of instructions. Those in `selective` compare an index with an unknown value, such as a
    length. Those in `masked_offsets` choose a buffer's offsets by an unknown mask. It also calls `on_comparison` for
    each comparison of known values.
    """

    def __init__(self, budget: Budget, coverage: Coverage) -> None:
        self.budget, self.reporter, self._machine, self._coverage = budget, budget.reporter, budget.machine, coverage
        self._code, self._dataflow = budget.machine.code, budget.dataflow
        self.on_comparison: Callable[[Waves, Step], None] | None = None
        self._failing = _bound_to_trap(self._code.flow, self._dataflow.steps)
        self._times: Counter[tuple[int, int]] = Counter()
        self._destinations: dict[int, list[int]] = {}
        self._sides: dict[int, tuple[GuessSides, int]] = {}
        self._regions: dict[int, Region] = {}
        self._open: list[_OpenGuess] = []
        self._doubted = 0  # waves, as bits
        self._lanes_off: set[int] = set()  # the instructions that a guessed mask ran with no lane on
        self._guarded: set[int] = set()
        self._lane_loads: set[int] = set()
        self.selective: set[int] = set()
        self.masked_offsets: set[int] = set()
        self.loops: dict[Loop, int] = {}  # those whose end was guessed, and where

    @staticmethod
    def of(waves: Waves) -> "Guesses":
        assert isinstance(waves.machine.steering, Guesses)
        return waves.machine.steering

    def prepare(self, waves: Waves) -> None:
        if self.budget.scope == "scalars":
            waves.registers[~VGPR] = UNKNOWN  # It holds the thread's number.

    def block(self, waves: Waves, block: Block) -> None:
        self.rejoin(waves, block.start, is_branch=True)

    def unknown_load(self, index: int) -> None:
        self._lane_loads.add(index)

    def rejoin(self, waves: Waves, index: int, is_branch: bool) -> None:
        """Ends the guesses that rejoin here: a branch's before this instruction, and a mask's after it."""
        for each in self._around(waves):
            if (each.region.end, each.region.is_branch) == (index, is_branch):
                self._close(waves, each)
        self._update_doubt(waves)

    def branch(self, waves: Waves, step: Step) -> Any:
        """The instruction that each wave goes to next."""
        assert step.run
        if step.name == "s_swappc_b64" and waves.unknown([key for key, _ in step.reads]):
            self.budget.stop(step.index, "the dry run was stopped at this call, whose target depends on loaded values")
        successors = self._code.kernel.successors(step.index)
        is_known = len(successors) < 2 or not waves.unknown([key for key, _ in step.reads])
        if self._failing and len(successors) == 2 and (self.reporter.doubt or not is_known):
            # An assertion on unknown values is taken to hold.
            holding = [each for each in successors if each not in self._failing]
            if len(holding) == 1:
                return holding[0]
        if is_known:
            return step.run(waves)
        region, flow = self._enter(waves, step), self._code.flow
        if step.index not in self._destinations:
            self._destinations[step.index] = [self._leads_to(waves, each) for each in successors]
        destinations = self._destinations[step.index]
        inside = [region.loop in flow.loops_around(each) for each in destinations]
        if region.loop and inside[0] != inside[1]:
            return successors[inside.index(self._repeats(waves, region))]
        if step.index not in self._sides:
            first, second = region.sides_of_branch(destinations)
            self._sides[step.index] = (first, second), int(region.weight(second) >= region.weight(first))
        self._note(region, "a branch depends on loaded values, and its longer side was counted")
        side = self._coverage.choose(step.index, *self._sides[step.index], self._dataflow.accesses_and_calls)
        # The loop may end through a flag that the other side sets.
        if region.loop and self._count(waves, step.index) % ASSUMED_ITERATIONS**2 == 0:
            side = 1 - side
        return successors[side]

    def mask(self, waves: Waves, step: Step) -> bool:
        """Whether the lanes for which a new EXEC mask is unknown stay on."""
        if self.budget.scope == "scalars" and not Region.of(self._code, step.index).steers:
            return True  # Every mask is unknown there, and the workgroup's path does not depend on this one.
        region = self._enter(waves, step)
        if region.loop:
            return self._repeats(waves, region)
        if step.index not in self._sides:
            on, off = region.sides_of_mask()
            is_other_longer = not region.is_arithmetic and region.weight(off) > region.weight(on)
            self._sides[step.index] = (on, off), int(is_other_longer)
        self._note(region, "a mask depends on loaded values, and every lane was taken to be on")
        side = self._coverage.choose(step.index, *self._sides[step.index], self._dataflow.accesses_and_calls)
        self._lanes_off |= self._sides[step.index][0][1 - side]
        return side == 0

    def unknown_address(self, index: int) -> None:
        self.reporter.leave_unchecked(index, "unknown", "its addresses or its mask depend on loaded values")
        if self.masked_offsets and index not in self._guarded:
            writers = (each for use in self._dataflow.address_uses(index) for each in self._dataflow.definitions(use))
            if not self.masked_offsets.isdisjoint(writers):
                self._guarded.add(index)

    def doubt_the_rest(self, waves: Waves) -> None:
        """Marks every later fault of these waves as uncertain, since a jump has had to estimate their registers."""
        self._doubted |= waves.members
        self._update_doubt(waves)

    def any_in(self, loop: Loop) -> bool:
        return any(loop in self._code.flow.loops_around(index) for index in self._regions)

    def made(self) -> Iterator[Guess]:
        """The guesses that the amount of work depends on."""
        waiting = [each.instructions for each in self._regions.values() if each.only_waits]
        for index, region in self._regions.items():
            if not region.is_arithmetic and not region.only_waits:
                is_count = index in self.loops.values()
                yield Guess(self.reporter.place(index), is_count, region.instructions.difference(*waiting))
        for index in sorted(self._guarded):
            yield Guess(self.reporter.place(index), False, frozenset([index]))

    def _around(self, waves: Waves) -> list[_OpenGuess]:
        return [each for each in self._open if each.members & waves.members]

    def _update_doubt(self, waves: Waves) -> None:
        doubts = [each.doubt for each in self._around(waves)]
        self.reporter.doubt = Doubt.UNKNOWN if self._doubted & waves.members else max(doubts, default=Doubt.NONE)

    def _enter(self, waves: Waves, step: Step) -> Region:
        region = self._regions[step.index] = Region.of(self._code, step.index)
        around = self._around(waves)
        if not any(each.region is region and not waves.members & ~each.members for each in around):
            doubt = Doubt.UNKNOWN if self._may_protect(region, [each.region for each in around]) else Doubt.POSSIBLE
            self._open.append(_OpenGuess(region, waves.members, doubt, waves.subset, waves.snapshot()))
            self._update_doubt(waves)
            self.budget.on_steps += _WORK_A_GUESS
        self.reporter.has_polled |= region.polls and not region.retries
        return region

    def _close(self, waves: Waves, guess: _OpenGuess) -> None:
        region = guess.region
        if waves.members & ~guess.who.members:  # Other waves have joined these, whose registers were not kept.
            forget_results(waves, None, region.instructions, region.same_either_way)
        else:
            not_run = region.instructions - self.budget.ran | region.instructions & self._lanes_off
            forget_results(waves, (guess.who, guess.registers), not_run, region.same_either_way)
        if region.writes_lds:
            waves.batch.lds.forget()
        guess.members &= ~waves.members
        if not guess.members:
            self._open.remove(guess)

    def _may_protect(self, region: Region, outer: list[Region]) -> bool:
        """Whether the real values could let the region run and still prevent a fault, as `index < length` does."""
        selects_lanes = not region.is_branch and not self._lane_loads.isdisjoint(region.loads)
        # A second test of the same value narrows its range, as the tests before an unrolled loop do.
        tests_again = any(region.loads & each.loads and region.comparisons - each.comparisons for each in outer)
        return selects_lanes or tests_again or not self.selective.isdisjoint(region.sources)

    def _note(self, region: Region, message: str) -> None:
        if not region.is_arithmetic:
            self.reporter.leave_unchecked(region.index, "unknown", message)

    def _count(self, waves: Waves, index: int) -> int:
        """How many times these waves have guessed here."""
        self._times[waves.members, index] += 1
        return self._times[waves.members, index]

    def _repeats(self, waves: Waves, region: Region) -> bool:
        """Whether a loop whose end is unknown runs again. A wait for other workgroups ends at once."""
        assert region.loop
        self.loops[region.loop] = region.index
        if region.only_waits:
            if not region.retries:
                self._note(
                    region, f"a loop waits for other {self.reporter.front_end.workgroup}s, and was taken to end at once"
                )
            return False
        self._note(region, f"a loop's count depends on loaded values, and {ASSUMED_ITERATIONS} iterations were checked")
        if self._count(waves, region.index) % ASSUMED_ITERATIONS == 0:
            return False
        for each in self._around(waves):
            if each.region is region:
                each.doubt = self.reporter.doubt = Doubt.UNKNOWN
        return True

    def _leads_to(self, waves: Waves, start: int) -> int:
        """Where a side of a branch arrives once the flags that it sets have been tested. The waves do not move."""
        saved, on_comparison, self.on_comparison = dict(waves.registers), self.on_comparison, None
        for _ in range(_LOOK_AHEAD):
            block = self._code.block(start)
            control, after = block.control, self._code.kernel.successors(block.indices[-1])
            if not after or any(_has_effects(step) for step in block.steps):
                break
            for _, run in self._machine.actions(block):
                run(waves)
            if control and control.run and waves.unknown([key for key, _ in control.reads]):
                break
            following = int(np.min(control.run(waves))) if control and control.run else after[0]
            if following not in self._code.flow.blocks:
                break
            start = following
        waves.registers.clear()
        waves.registers.update(saved)
        self.on_comparison = on_comparison
        return start


def _has_effects(step: Step) -> bool:
    return step.unit in ("memory", "lds") or step.name in ("s_swappc_b64", "unsupported") or writes_exec(step)


def _bound_to_trap(flow: ControlFlow, steps: list[Step]) -> set[int]:
    """The blocks from which every path leads to a trap."""
    traps = {step.index for step in steps if step.name == "s_trap"}
    failing, size = set(flow.blocks) if traps else set(), -1
    while size != (size := len(failing)) and traps:
        for start, block in reversed(flow.blocks.items()):
            if traps.isdisjoint(block) and not (flow.after[start] and failing.issuperset(flow.after[start])):
                failing.discard(start)
    return failing
