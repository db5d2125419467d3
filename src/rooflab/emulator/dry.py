"""A dry run: a few workgroups and no memory. A loaded value is unknown, and so is whatever depends on it."""

import itertools
import math
from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from rooflab.emulator.code import Block
from rooflab.emulator.counters import Tally
from rooflab.emulator.events import Observer, Stopped
from rooflab.emulator.loop_flow import depths_after
from rooflab.emulator.loops import Loops
from rooflab.emulator.operands import Step
from rooflab.emulator.waves import ALL_BITS, EXEC, KNOWN, TRUE, UNKNOWN, VGPR, Waves
from rooflab.isa.program import Program

if TYPE_CHECKING:
    from rooflab.emulator.machine import Machine

ASSUMED_TRIPS = 8
MOST_INSTRUCTIONS = 400_000
# How many workgroups are taken from between the ends of an axis, by how many axes have more than one.
_BETWEEN = {1: 9, 2: 2, 3: 1}


def sample(grid: tuple[int, int, int]) -> tuple[np.ndarray, np.ndarray]:
    """Linear ids, and how many workgroups each stands for: the ends of each axis, and evenly spread ones between."""
    between = _BETWEEN[max(1, sum(size > 2 for size in grid))]
    axes = []
    for size in grid:
        if size <= between + 3:
            axes.append([(n, 1.0) for n in range(size)])
            continue
        # The second is there for what neighbours do to each other.
        ends = [0, 1, size - 1] if between > 1 or not axes else [0, size - 1]
        # With the same points on two axes, a triangular grid would be sampled along its diagonal.
        first, count, taken = len(ends) - 1, size - len(ends), between + (between == 2 and bool(axes))
        middle = [(first + int((n + 0.5) * count / taken), count / taken) for n in range(taken)]
        axes.append(sorted([(n, 1.0) for n in ends] + middle))
    points = list(itertools.product(*reversed(axes)))
    ids = [x + grid[0] * (y + grid[1] * z) for (z, _), (y, _), (x, _) in points]
    return np.array(ids, np.int64), np.array([math.prod(weight for _, weight in point) for point in points])


class DryRun:
    """Once it has `assumed` which way a branch or a mask goes, what it finds may not be real."""

    def __init__(self, machine: "Machine") -> None:
        self.machine, self.assumed, self.executed = machine, False, 0
        self.assumed_loops: Counter[int] = Counter()
        self.loops: Loops | None = None
        self._failing = _bound_to_trap(machine.program)
        self._longer_first: dict[int, list[int]] = {}
        self._guesses: Counter[tuple[int, int]] = Counter()
        self._runs: dict[Block, list] = machine.code.memo.setdefault("dry runs", {})

    def skip_loops(self, tally: Tally) -> Observer:
        self.loops = Loops(self.machine, tally)
        return self.loops

    def runs_of(self, block: Block) -> list[tuple[int, Callable[[Waves], Any]]]:
        self.executed += len(block.steps)
        if self.executed > MOST_INSTRUCTIONS:
            reason = f"the dry run stopped after {MOST_INSTRUCTIONS:,} instructions"
            self.machine.leave_unchecked(block.start, "limit", reason)
            raise Stopped
        if block not in self._runs:
            steps = self.machine.code.steps
            self._runs[block] = [(n, run if steps[n].tracks_unknowns else _tracking(steps[n])) for n, run in block.runs]
        return self._runs[block]

    def guess(self, waves: Waves, index: int) -> int:
        """How many times these waves have guessed here."""
        self._guesses[waves.members, index] += 1
        return self._guesses[waves.members, index]

    def assume(self, index: int, what: str) -> None:
        self.assumed = True
        self.machine.leave_unchecked(index, "unknown", what)

    def branch(self, waves: Waves, step: Step) -> Any:
        """One that depends on loaded values skips nothing, and stays in its loop for a few trips."""
        assert step.run
        successors, instructions = self.machine.program.successors(step.index), self.machine.code.instructions
        is_known = len(successors) < 2 or not waves.unknown([key for key, _ in step.reads])
        if self._failing and len(successors) == 2 and (self.assumed or not is_known):
            # An assertion on loaded values is taken to hold.
            holding = [each for each in successors if each not in self._failing]
            if len(holding) == 1:
                return holding[0]
        if is_known:
            target = step.run(waves)
            if self.loops and successors and successors[0] <= step.index:
                self.loops.passed(waves, step.index, bool(np.all(target == successors[0])))
            return target
        taken, following = successors
        depth, depths = instructions[step.index].loop_depth, depths_after(self.machine.program, step.index)
        if min(depths) >= depth and (depth or taken > step.index):
            self.assume(step.index, "a branch depends on loaded values, and only its longer side was assumed to run")
            if step.index not in self._longer_first:
                reach = {
                    n: _reach(self.machine.program, step.index, self._leads_to(waves, n)) for n in (following, taken)
                }
                self._longer_first[step.index] = sorted(reach, key=reach.__getitem__, reverse=True)
            # A loop may leave through a flag that such a branch sets.
            return self._longer_first[step.index][
                bool(depth) and not self.guess(waves, step.index) % (8 * ASSUMED_TRIPS)
            ]
        self.assume(step.index, f"a loop's trip count depends on loaded values, and {ASSUMED_TRIPS} was assumed")
        self.assumed_loops[step.index] += 1
        stay, leave = (following, taken) if depths[1] > depths[0] else (taken, following)
        return stay if self.guess(waves, step.index) % ASSUMED_TRIPS else leave

    def _leads_to(self, waves: Waves, start: int) -> int:
        """The compiler often joins both sides of a branch, and parts them again by a flag. This looks past that."""
        saved, loops, self.loops = dict(waves.registers), self.loops, None
        for _ in range(4):
            block = self.machine.code.block(start)
            control, after = block.control, self.machine.program.successors(block.indices[-1])
            if not after or any(step.tracks_unknowns or step.name == "s_swappc_b64" for step in block.steps):
                break
            for _, run in self.runs_of(block):
                run(waves)
            if control and control.run and waves.unknown([key for key, _ in control.reads]):
                break
            following = int(np.min(control.run(waves))) if control and control.run else after[0]
            if following not in self.machine.code.starts:
                break
            start = following
        waves.registers.clear()
        waves.registers.update(saved)
        waves.read_exec()
        self.loops = loops
        return start


def _reach(program: Program, branch: int, start: int) -> int:
    """How many instructions can run from `start` before this branch does again."""
    ends = {block.start: block[-1] for block in program.blocks}
    seen, work = set(), [start]
    while work:
        if (first := work.pop()) not in seen:
            seen.add(first)
            work += program.successors(ends[first]) if ends[first] != branch else ()
    return sum(ends[first] + 1 - first for first in seen)


def _bound_to_trap(program: Program) -> set[int]:
    """The first instructions of the blocks from which every path leads to a trap."""
    traps = {index for index, each in enumerate(program.instructions) if each.name == "s_trap"}
    failing, size = {block.start for block in program.blocks} if traps else set(), -1
    while size != (size := len(failing)) and traps:
        for block in reversed(program.blocks):
            after = program.successors(block[-1])
            if traps.isdisjoint(block) and not (after and failing.issuperset(after)):
                failing.discard(block.start)
    return failing


def _tracking(step: Step) -> Callable[[Waves], None]:
    """The step, marking what it makes unknown. A vector result that is wholly unknown is not computed."""
    flows = [([(~key, bits) for key, bits in reads], writes) for reads, writes in step.flows if writes]
    written = [key for key, _ in step.writes]
    skippable, is_compare = all(key >= VGPR for key in written), step.name.startswith("v_cmp")
    run, masks = step.run, [key for key in written if key < VGPR]
    assert run

    def unknown_in(waves: Waves, reads: list[tuple[int, int]]) -> np.ndarray:
        file, found = waves.registers, KNOWN
        for key, bits in reads:
            if (marks := file[key]) is UNKNOWN:
                return UNKNOWN
            if marks is not KNOWN:
                found = found | marks & bits
        if found is KNOWN:
            return KNOWN
        lanes = found != 0
        if step.crosses_lanes:
            return UNKNOWN if lanes.any() else KNOWN
        lanes = lanes if waves.active is None or step.unit == "scalar" else lanes & waves.active
        return KNOWN if not lanes.any() else UNKNOWN if lanes.all() else lanes * np.uint32(ALL_BITS)

    def tracked(waves: Waves) -> None:
        marks, dry = [unknown_in(waves, reads) for reads, _ in flows], waves.machine.dry_run
        assert dry
        if is_compare and marks[0] is not KNOWN:
            # Lanes are assumed to take part. Now and then they do not, or a loop that waits for that would never end.
            holds = TRUE if dry.guess(waves, step.index) % (8 * ASSUMED_TRIPS) else ~TRUE
            for key in masks[:: waves.lanes // 32]:
                waves.set_mask(key, holds if waves.active is None else holds & waves.active)
            waves.read_exec()
        elif not skippable or not flows or any(each is not UNKNOWN for each in marks):
            if step.compared and dry.loops and all(each is KNOWN for each in marks):
                dry.loops.compared(waves, step)
            run(waves)
        for (_, writes), unknown in zip(flows, marks, strict=True):
            for key, bits in writes:
                if key >= VGPR or unknown is KNOWN:
                    waves.mark(key, bits, unknown)
                elif key in (EXEC, EXEC + 1):
                    dry.assume(step.index, "a mask or a branch depends on loaded values, and was assumed to hold")
                else:
                    waves.mark(key, bits, UNKNOWN)

    return tracked
