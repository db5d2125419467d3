"""Whether bank conflicts or scattered accesses matter: how much less the busiest unit would have to do without them.

This takes the time model's costs of each unit, at their nominal rates, but no latency and no launch. So it needs only a
run's totals, and gives the same answer at a test's small sizes as at real ones.
"""

from collections.abc import Iterator
from dataclasses import replace

from rooflab.checks.access_patterns import Suspect
from rooflab.checks.rules import Fault
from rooflab.checks.sanitizer import Execution
from rooflab.emulator.machine import Setup
from rooflab.hardware import Gpu, example_gpu
from rooflab.predict.card import Card
from rooflab.predict.constants import NOMINAL
from rooflab.predict.repairs import time_after
from rooflab.predict.tracing import totals_as_work
from rooflab.predict.work import Work

_TERMS = ("issue", "caches")
_WORTH_A_FINDING = 0.1


def costly_faults(setup: Setup, execution: Execution, gpu: Gpu) -> list[Fault]:
    if not execution.suspects:
        return []
    # A test suite repeats the same launch many times.
    key = "costly faults", gpu.id, setup.dispatch.grid, repr(execution.counters.as_dict()), *execution.suspects
    if key not in setup.code.memo:
        setup.code.memo[key] = list(_costly(setup, execution, gpu))
    return setup.code.memo[key]


def _costly(setup: Setup, execution: Execution, gpu: Gpu) -> Iterator[Fault]:
    """A card whose figures are unknown is judged as another of its target."""
    card = Card.of(gpu) or Card.of(example_gpu(gpu.arch))
    constants = NOMINAL.get(setup.code.architecture.family)
    if not card or not constants:
        return
    work = totals_as_work(setup, execution.trace)
    for suspect in execution.suspects:
        work = _with_overfetch(work, suspect)
    whole = time_after(work, None, None, card, constants, _TERMS)
    for fault, instructions, _ in execution.suspects:
        # Conflicts on several lines add up in one unit, so they are judged together.
        places = {setup.code.instructions[index].place for index in instructions} or None
        if (saving := 1 - time_after(work, fault.rule, places, card, constants, _TERMS) / whole) >= _WORTH_A_FINDING:
            yield fault._replace(cost=f"{fault.cost}; with that fixed, the busiest unit has {saving:.0%} less to do")


def _with_overfetch(work: Work, suspect: Suspect) -> Work:
    numbers = {work.accesses[index].stream for index in suspect.instructions}
    streams = (
        each._replace(fetched=suspect.overfetch) if n in numbers else each for n, each in enumerate(work.streams)
    )
    return replace(work, streams=tuple(streams))
