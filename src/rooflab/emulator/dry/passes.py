"""The passes of a dry run: a survey of addresses, then a few programs with every check, then other sides of guesses."""

import math
from collections.abc import Sequence

import numpy as np

from rooflab.emulator.dry import sampling
from rooflab.emulator.dry.coverage import Coverage
from rooflab.emulator.dry.execution import DryRun
from rooflab.emulator.dry.loops import Loops
from rooflab.emulator.dry.survey import Survey, survey
from rooflab.emulator.dry.wraps import Wraps, may_wrap_inside
from rooflab.emulator.events import Dispatch, Observer, Pointer
from rooflab.emulator.findings import Findings
from rooflab.emulator.machine import Machine, Outcome
from rooflab.emulator.memory import Memory
from rooflab.isa.program import Program

# Each takes the other side of the guesses at one more level of nesting.
_MOST_OTHER_PASSES = 3


def _checking_pass(machine: Machine, coverage: Coverage, wraps: Wraps | None) -> Outcome:
    dry = DryRun(machine, "all", coverage=coverage, wraps=wraps)
    has_ended = machine.run([dry, *machine.checks(), Loops(dry), *([wraps] if wraps else [])])
    machine.tally.trace.guesses = list(dry.guesses.made())
    return machine.outcome(has_ended)


def dry_run(program: Program, memory: Memory, dispatch: Dispatch) -> Outcome:
    count, findings, coverage = math.prod(dispatch.grid), Findings(), Coverage()
    wraps = Wraps() if may_wrap_inside([each for each in dispatch.arguments if isinstance(each, Pointer)]) else None
    sample = sampling.by_position(dispatch.grid)
    surveyed = Survey(Findings(), sample.ids, None)
    if len(sample.ids) < count:
        surveyed = survey(program, memory, dispatch, sample.ids, wraps)
    if surveyed.sizes and not sampling.is_typical(sample, surveyed.sizes):
        sample = sampling.by_work(surveyed.sizes, count)

    machine = Machine(program, memory, dispatch, findings, *sample)
    outcome = _checking_pass(machine, coverage, wraps)
    for _ in range(_MOST_OTHER_PASSES):
        if outcome.stopped or not coverage.plan():
            break
        other = Machine(program, memory, dispatch, Findings(), *sample)
        _checking_pass(other, coverage, wraps)
        other.findings.forget("limit")
        findings.include(other.findings)
    for index in coverage.left_out():
        machine.leave_unchecked(index, "unknown", "it runs only for other loaded values than those that were guessed")
    findings.include(surveyed.findings)
    if wraps:
        wraps.report(findings)
    stopped = outcome.stopped or any(each.kind == "limit" for each in findings.unchecked)
    checked = 0 if stopped else len(np.union1d(surveyed.checked, sample.ids))
    return Outcome(findings.faults, findings.unchecked, outcome.counters, outcome.trace, stopped, checked)


def observe_addresses(
    program: Program, memory: Memory, dispatch: Dispatch, ids: Sequence[int], observer: Observer
) -> None:
    """Shows the observer every access that these programs make, in every iteration, until it raises Stopped."""
    machine = Machine(program, memory, dispatch, Findings(), np.asarray(ids, np.int64))
    machine.run([DryRun(machine, "addresses", math.inf), observer])
