"""One pass of a dry run: some workgroups, executed without the values that it does not know."""

import functools
from collections.abc import Sequence

import numpy as np

from rooflab.checks.front_end import FrontEnd
from rooflab.checks.sanitizer import Sanitizer
from rooflab.dry.budget import Budget, Scope
from rooflab.dry.coverage import Coverage
from rooflab.dry.guesses import Guesses
from rooflab.dry.loops import Loops
from rooflab.dry.unknowns import tracking
from rooflab.dry.wraps import WrapEvidence, Wraps, carrying
from rooflab.emulator import scheduler
from rooflab.emulator.code import Action, Block, Step
from rooflab.emulator.machine import Machine, Observer, Setup, Waves
from rooflab.emulator.registers import ALL_BITS, UNKNOWN


class DryPass:
    """`ids` has the workgroups' linear ids, and `weights` how many each stands for in the counters."""

    def __init__(
        self,
        setup: Setup,
        front_end: FrontEnd,
        ids: np.ndarray,
        scope: Scope,
        *,
        weights: np.ndarray | None = None,
        allowed: float | None = None,
        coverage: Coverage | None = None,
        wraps: WrapEvidence | None = None,
    ) -> None:
        # With only scalar instructions, all the waves of a workgroup are alike, so one of them is run.
        self.machine = Machine(setup._replace(waves=1, lds_bytes=0) if scope == "scalars" else setup, ids)
        self.sanitizer = Sanitizer(self.machine, front_end, weights)
        self.findings, self.tally, reporter = self.sanitizer.findings, self.sanitizer.tally, self.sanitizer.reporter
        self.budget = Budget(reporter, scope, allowed)
        self.guesses = Guesses(self.budget, coverage or Coverage())
        self.loops = Loops(self.guesses, self.tally, keeps_lost_bits=bool(wraps))
        self._wraps = Wraps(reporter, wraps) if wraps else None
        self._actions: dict[Block, list] = setup.code.memo.setdefault(("dry actions", scope, bool(wraps)), {})
        self.machine.steering, self.machine.actions = self.guesses, self._actions_of

    def run(self, *others: Observer) -> bool:
        """Whether every workgroup ran to its end. Long loops are skipped."""
        checks = self.sanitizer.all_checks() if self.budget.scope == "all" else self.sanitizer.address_checks()
        self.guesses.on_comparison = self.loops.compared
        observers = [self.guesses, self.budget, *checks, *others, self.loops]
        return scheduler.run(self.machine, [*observers, self._wraps] if self._wraps else observers)

    def show(self, observer: Observer) -> None:
        """Runs every iteration with no checks, until the observer raises Stopped."""
        scheduler.run(self.machine, [self.guesses, self.budget, observer])

    def _actions_of(self, block: Block) -> Sequence[tuple[int, Action]]:
        if block not in self._actions:
            steps = [step for step in block.steps if step.run and step is not block.control]
            actions = [(step.index, action) for step in steps if (action := self._action_of(step))]
            if self.budget.scope != "all":
                results = [step.writes[0][0] for step in steps if step.writes and self.budget.executes(step)]
                actions.append((block.indices[-1], functools.partial(_count_lanes, results)))
            self._actions[block] = actions
        return self._actions[block]

    def _action_of(self, step: Step) -> Action | None:
        """What to execute for a step. It is cached for later passes and launches, so it must not refer to this pass."""
        dataflow = self.budget.dataflow
        if not self.budget.executes(step):
            return step.check if step.index in dataflow.accesses else None
        if self.budget.scope == "scalars" and step.name.startswith("v_mbcnt"):
            return lambda waves: waves.mark(step.writes[0][0], ALL_BITS, UNKNOWN)
        is_addressing = step.index in dataflow.addressing
        action = tracking(step, is_addressing)
        if self._wraps and is_addressing:
            return carrying(step, self.machine.code.instructions[step.index], action)
        return action


def _count_lanes(keys: Sequence[int], waves: Waves) -> None:
    file = waves.registers
    Guesses.of(waves).budget.on_lanes += sum(file[key].size for key in keys if file[~key] is not UNKNOWN)
