"""Runs a launch: every program with its values, or as a dry run."""

import functools
from collections.abc import Callable

from rooflab.emulator.dry.length import length_of
from rooflab.emulator.dry.passes import dry_run
from rooflab.emulator.events import Dispatch, Observer
from rooflab.emulator.findings import Findings
from rooflab.emulator.limit import Limit
from rooflab.emulator.machine import Machine, Outcome
from rooflab.emulator.memory import Memory
from rooflab.emulator.waves import Waves
from rooflab.isa.program import Program


def run(
    program: Program,
    memory: Memory,
    dispatch: Dispatch,
    *,
    limited: bool = True,
    watch: dict[int, Callable[[Waves], None]] | None = None,
    before: dict[int, Callable[[Waves], None]] | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> Outcome:
    """The options are for emulation: unless it is `limited`, it may take any time.

    `watch` calls a function after the instruction of each index, and `before` before it.
    """
    if dispatch.dry:
        return dry_run(program, memory, dispatch)
    machine = Machine(program, memory, dispatch, Findings())
    machine.watched, machine.watched_before = watch or {}, before or {}
    limit: list[Observer] = [Limit(machine, functools.partial(length_of, machine))] if limited else []
    return machine.outcome(machine.run([*machine.checks(), *limit], progress))
