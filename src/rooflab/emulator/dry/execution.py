"""One pass of a dry run: which instructions it executes, and how much it may spend."""

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal, NoReturn

from rooflab.emulator.code import Block
from rooflab.emulator.dataflow import Dataflow
from rooflab.emulator.dry.coverage import Coverage
from rooflab.emulator.dry.guesses import Guesses
from rooflab.emulator.dry.unknowns import Run, tracking
from rooflab.emulator.dry.wraps import Wraps, carrying
from rooflab.emulator.events import Access, Observer, Stopped
from rooflab.emulator.limit import LoopWatch
from rooflab.emulator.operands import Step
from rooflab.emulator.waves import ALL_BITS, UNKNOWN, VGPR, Waves

if TYPE_CHECKING:
    from rooflab.emulator.dry.loops import Loops
    from rooflab.emulator.machine import Machine

# What a pass executes: every instruction; those that addresses, masks and branches depend on; or of the latter,
# only those that are the same in every lane, which costs as much for a program as the others do for a lane.
Scope = Literal["all", "addresses", "scalars"]

# Work is counted in operations on one lane, which take about a nanosecond. Starting a pass or an instruction costs
# as much as many lanes do, and an access makes several operations on each of its lanes.
LANES_A_PASS, LANES_A_STEP, _OPERATIONS_AN_ACCESS = 1_000_000, 16_000, 4
# Turning to other waves copies their registers.
_STEPS_A_SWITCH, _OPERATIONS_A_SWITCH = 20, 4
MOST_WORK = 800_000 * LANES_A_STEP


class DryRun(Observer):
    """Steers a Machine whose tensors may have no data. It stops once the work that it has `spent` passes `allowed`.

    `executed` counts instructions, also those that the scope leaves out, and `ran` has their indices.
    """

    def __init__(
        self,
        machine: "Machine",
        scope: Scope,
        allowed: float | None = None,
        coverage: Coverage | None = None,
        wraps: Wraps | None = None,
    ) -> None:
        self.machine, self.scope, self.allowed, self.wraps = (
            machine,
            scope,
            MOST_WORK if allowed is None else allowed,
            wraps,
        )
        self.dataflow = Dataflow.of(machine.code)
        self.guesses = Guesses(self, coverage or Coverage())
        self.loops: Loops | None = None
        self.executed, self.ran = 0, set[int]()
        self.on_steps, self.on_lanes = LANES_A_PASS, 0
        self.endless: int | None = None  # a branch of a loop that is certain never to end
        self._members = 0  # the waves that ran last
        self._watch = LoopWatch(machine.code.flow)
        self._runs: dict[Block, list] = machine.code.memo.setdefault(f"dry runs {scope} {bool(wraps)}", {})
        machine.dry_run = self

    @property
    def spent(self) -> int:
        return self.on_steps + self.on_lanes

    def prepare(self, waves: Waves) -> None:
        if self.scope == "scalars":
            waves.registers[~VGPR] = UNKNOWN  # It holds the thread's number.

    def block(self, waves: Waves, block: Block) -> None:
        self.guesses.arrive(waves, block.start, is_branch=True)
        self.executed += len(block.steps)
        if waves.members != self._members:
            self._members = waves.members
            self.on_steps += _STEPS_A_SWITCH * LANES_A_STEP
            self.on_lanes += _OPERATIONS_A_SWITCH * waves.size * (self.scope != "scalars")
        if block.start not in self.ran:
            self.ran.update(block.indices)
        self.on_steps += LANES_A_STEP * (block.cost if self.scope == "all" else len(self.runs_of(block)) + 2)
        self._watch.passed(block, self.spent)
        if self.spent > self.allowed:
            index = self._watch.longest(block, self.spent / 2)
            self.stop(index, "the dry run was stopped in this loop, whose iterations it can neither skip nor all run")

    def access(self, waves: Waves, access: Access) -> None:
        if self.scope != "all" and access.offsets is not None:
            self.on_steps += _OPERATIONS_AN_ACCESS * LANES_A_STEP
            self.on_lanes += _OPERATIONS_AN_ACCESS * access.offsets.size

    def stop(self, index: int, reason: str) -> NoReturn:
        self.machine.leave_unchecked(index, "limit", reason)
        raise Stopped

    def executes(self, step: Step) -> bool:
        """Whether the step's results are computed."""
        if self.scope == "scalars" and step.writes_lds:
            return False
        return self.scope == "all" or step.index in self.dataflow.addressing

    def runs_of(self, block: Block) -> Sequence[tuple[int, Run]]:
        if block not in self._runs:
            steps = [step for step in block.steps if step.run and step is not block.control]
            runs = [(step.index, run) for step in steps if (run := self._run_of(step))]
            if self.scope != "all":
                results = [step.writes[0][0] for step in steps if step.writes and self.executes(step)]
                runs.append((block.indices[-1], functools.partial(_count_lanes, results)))
            self._runs[block] = runs
        return self._runs[block]

    def _run_of(self, step: Step) -> Run | None:
        if not self.executes(step):
            return step.check if step.index in self.dataflow.accesses else None
        if self.scope == "scalars" and step.name.startswith("v_mbcnt"):
            return lambda waves: waves.mark(step.writes[0][0], ALL_BITS, UNKNOWN)
        is_addressing = step.index in self.dataflow.addressing
        run = tracking(step, is_addressing)
        return carrying(step, self.machine.code.instructions[step.index], run) if self.wraps and is_addressing else run


def _count_lanes(keys: Sequence[int], waves: Waves) -> None:
    file, dry = waves.registers, waves.machine.dry_run
    assert dry
    dry.on_lanes += sum(file[key].size for key in keys if file[~key] is not UNKNOWN)
