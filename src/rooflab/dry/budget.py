"""How much one pass of a dry run executes, and how much work it may spend."""

from typing import Literal, NoReturn

from rooflab.checks.reporter import Reporter
from rooflab.dry.limit import LoopWatch
from rooflab.emulator.accesses import Access
from rooflab.emulator.code import Block, Step
from rooflab.emulator.dataflow import Dataflow
from rooflab.emulator.machine import Observer, Waves
from rooflab.emulator.stops import Stopped

# What a pass executes. `all` is every instruction. `addresses` is those that addresses, masks and branches depend on.
# `scalars` is those of them whose results are the same in every lane, so a whole workgroup costs as little as one lane.
Scope = Literal["all", "addresses", "scalars"]

# Work is counted in operations on one lane, which take about a nanosecond. Starting a pass or an instruction costs
# as much as many lanes do, and an access makes several operations on each of its lanes.
LANES_A_PASS, LANES_A_STEP, _OPERATIONS_AN_ACCESS = 1_000_000, 16_000, 4
# Switching to other waves copies their registers.
_STEPS_A_SWITCH, _OPERATIONS_A_SWITCH = 20, 4
MOST_WORK = 800_000 * LANES_A_STEP


class Budget(Observer):
    """Stops a pass once the work that it has `spent` exceeds what is `allowed`.

    `executed` counts instructions, also those that the scope leaves out, and `ran` has their indices.
    """

    def __init__(self, reporter: Reporter, scope: Scope, allowed: float | None) -> None:
        self.machine, self.reporter, self.scope = reporter.machine, reporter, scope
        self.allowed, self.dataflow = MOST_WORK if allowed is None else allowed, Dataflow.of(self.machine.code)
        self.executed, self.ran = 0, set[int]()
        self.on_steps, self.on_lanes = LANES_A_PASS, 0
        self._members = 0  # the waves that ran last
        self._watch = LoopWatch(self.machine.code.flow)

    @property
    def spent(self) -> int:
        return self.on_steps + self.on_lanes

    def block(self, waves: Waves, block: Block) -> None:
        self.executed += len(block.steps)
        if waves.members != self._members:
            self._members = waves.members
            self.on_steps += _STEPS_A_SWITCH * LANES_A_STEP
            self.on_lanes += _OPERATIONS_A_SWITCH * waves.size * (self.scope != "scalars")
        if block.start not in self.ran:
            self.ran.update(block.indices)
        self.on_steps += LANES_A_STEP * (block.cost if self.scope == "all" else len(self.machine.actions(block)) + 2)
        self._watch.passed(block, self.spent)
        if self.spent > self.allowed:
            index = self._watch.longest(block, self.spent / 2)
            self.stop(index, "the dry run was stopped in this loop, whose iterations it can neither skip nor all run")

    def access(self, waves: Waves, access: Access) -> None:
        if self.scope != "all" and access.offsets is not None:
            self.on_steps += _OPERATIONS_AN_ACCESS * LANES_A_STEP
            self.on_lanes += _OPERATIONS_AN_ACCESS * access.offsets.size

    def stop(self, index: int, reason: str) -> NoReturn:
        self.reporter.leave_unchecked(index, "limit", reason)
        raise Stopped

    def executes(self, step: Step) -> bool:
        """Whether the step's results are computed."""
        if self.scope == "scalars" and step.writes_lds:
            return False
        return self.scope == "all" or step.index in self.dataflow.addressing
