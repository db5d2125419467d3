"""Finds a `__syncthreads()` that some threads of a block leave out, and then go on with the others.

A card's barrier counts waves, and stops counting one that has ended. So threads may return early, and whole waves may
wait at different barriers. What is wrong is that two threads reach one access after different numbers of barriers.
"""

from dataclasses import dataclass, field

import numpy as np

from rooflab.checks.reporter import Reporter
from rooflab.emulator.accesses import Access
from rooflab.emulator.code import Code
from rooflab.emulator.machine import Batch, Observer, Waves
from rooflab.emulator.registers import TRUE

_NONE = -1


def has_only_block_barriers(code: Code) -> bool:
    """Kernels use a bare `s_barrier` to set waves apart on purpose. Without source lines, every barrier may be one."""
    if "only block barriers" not in code.memo:
        barriers = [each for each in code.instructions if each.decoded.effect == "barrier"]
        are_named = (any(name.startswith("__syncthreads") for name in each.builtins) for each in barriers)
        code.memo["only block barriers"] = bool(barriers) and all(are_named)
    return code.memo["only block barriers"]


def _witnesses(code: Code) -> set[int]:
    """The instructions that a thread can reach after a barrier, and never again after a later one.

    One that the compiler has merged from several statements may stand for an early return as well.
    """
    if "after barriers" not in code.memo:
        flow, own = code.flow, code.flow.reachable([code.entry], None)
        names = ("s_barrier", "s_barrier_wait", "s_swappc_b64")
        barriers = [index for index in own if code.instructions[index].name in names]
        loops = {loop for index in barriers for loop in flow.loops_around(index)[:1]}
        repeated = {index for loop in loops for index in flow.instructions_of(loop)}
        later = flow.reachable(barriers, None) - repeated
        code.memo["after barriers"] = {index for index in later if not code.instructions[index].merged}
    return code.memo["after barriers"]


@dataclass
class _Counts:
    """`passed` counts each thread's barriers, but for those that all of its block reached at once.

    `partial` is each block's last barrier of the other kind. `expected` has each block's count at an access.
    """

    passed: np.ndarray
    partial: np.ndarray
    expected: dict[int, np.ndarray] = field(default_factory=dict)


class Barriers(Observer):
    """It needs to know which threads take each branch, so no dry run has it."""

    def __init__(self, reporter: Reporter) -> None:
        self._reporter, self._machine = reporter, reporter.machine
        self._witnesses = _witnesses(self._machine.code)

    def _counts(self, batch: Batch) -> _Counts:
        if self not in batch.notes:
            batch.notes[self] = _Counts(np.zeros(batch.whole.shape, np.int32), np.full(batch.shape[0], _NONE))
        return batch.notes[self]

    def arrive(self, waves: Waves, instruction: int) -> None:
        if waves.active is None and len(waves.waves) == waves.batch.shape[1] and self not in waves.batch.notes:
            return
        counts, active = self._counts(waves.batch), TRUE if waves.active is None else waves.active
        passed = counts.passed[waves.where]
        if (is_behind := (active & (passed < passed.max(2, keepdims=True))).any((1, 2))).any():
            self._report(waves, counts, is_behind, instruction)
        counts.passed[waves.where] = passed + active
        arrived = np.broadcast_to(active, waves.shape).sum((1, 2))
        counts.partial[waves.groups[arrived < self._machine.dispatch.threads]] = instruction

    def access(self, waves: Waves, access: Access) -> None:
        is_together = len(waves.waves) == waves.batch.shape[1] and self not in waves.batch.notes
        if is_together or access.scalar or access.instruction not in self._witnesses:
            return
        counts, active = self._counts(waves.batch), TRUE if access.active is None else access.active
        expected = counts.expected.setdefault(access.instruction, np.full(waves.batch.shape[0], _NONE))
        passed = np.where(active, counts.passed[waves.where], _NONE)
        before = expected[waves.groups]
        expected[waves.groups] = count = np.where(before == _NONE, passed.max((1, 2)), before)
        if (differs := (active & (passed != count[:, None, None])).any((1, 2))).any():
            self._report(waves, counts, differs, access.instruction)

    lds = access

    def _report(self, waves: Waves, counts: _Counts, wrong: np.ndarray, later: int) -> None:
        reporter, group = self._reporter, waves.groups[wrong.argmax()]
        message = (
            f"only some threads of {reporter.workgroup(waves.batch.ordinals[group])} reach this `__syncthreads()`, and "
            f"the others go on to line {reporter.place(later).line} without it"
        )
        reporter.fault("divergent-barrier", int(counts.partial[group]), message)
