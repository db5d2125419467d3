"""The passes of a dry run: a survey of addresses, a few workgroups with every check, then other sides of guesses."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from rooflab.checks.findings import Findings
from rooflab.checks.front_end import FrontEnd
from rooflab.checks.sanitizer import Execution
from rooflab.dry import sampling
from rooflab.dry.coverage import Coverage
from rooflab.dry.dry_pass import DryPass
from rooflab.dry.survey import Survey, survey
from rooflab.dry.wraps import WrapEvidence, may_wrap_inside
from rooflab.emulator.machine import Observer, Setup
from rooflab.emulator.memory import SLOT_BITS

# Each further pass takes the other side of the guesses, at one more level of nesting.
_MOST_OTHER_PASSES = 3


def dry_run(setup: Setup, front_end: FrontEnd, observers: Sequence[Observer] = ()) -> Execution:
    """`observers` watch the first pass with every check."""
    dispatch, coverage = setup.dispatch, Coverage()
    may_wrap = any(
        may_wrap_inside(each, setup.memory.slots.get(each.address >> SLOT_BITS)) for each in dispatch.pointers
    )
    wraps = WrapEvidence() if may_wrap else None
    sample = sampling.by_position(dispatch.grid)
    surveyed = Survey(Findings(), sample.ids, None, np.zeros(0, np.int64))
    if len(sample.ids) < dispatch.workgroups:
        surveyed = survey(setup, front_end, sample.ids, wraps)
    if surveyed.sizes and not sampling.is_typical(sample, surveyed.sizes):
        sample = sampling.by_work(surveyed.sizes, dispatch.workgroups)

    def checking_pass() -> DryPass:
        return DryPass(setup, front_end, sample.ids, "all", weights=sample.weights, coverage=coverage, wraps=wraps)

    first = checking_pass()
    execution = first.sanitizer.execution(first.run(*observers))
    execution.trace.guesses = list(first.guesses.made())
    findings, reporter = first.findings, first.sanitizer.reporter
    for _ in range(_MOST_OTHER_PASSES):
        if execution.stopped or not coverage.plan():
            break
        other = checking_pass()
        other.run()
        other.findings.forget("limit")
        findings.include(other.findings)
    if len(surveyed.colliding) and not execution.stopped:
        pairs = DryPass(setup, front_end, surveyed.colliding, "all")
        pairs.run()
        pairs.findings.forget("limit")
        findings.include(pairs.findings)
    for index in coverage.left_out():
        reporter.leave_unchecked(
            index, "unknown", "it is on a side of a branch on loaded values that the dry run did not take"
        )
    findings.include(surveyed.findings)
    if wraps:
        wraps.report(reporter)
    stopped = execution.stopped or any(each.kind == "limit" for each in findings.unchecked)
    checked = 0 if stopped else len(np.union1d(surveyed.checked, sample.ids))
    return replace(execution, stopped=stopped, workgroups_checked=checked)
