"""What the fix for a finding would make of a launch's work, and so of its time."""

from collections.abc import Collection
from dataclasses import replace

from rooflab.isa.places import Place
from rooflab.predict.caches import traffic
from rooflab.predict.card import Card
from rooflab.predict.constants import Constants
from rooflab.predict.model import TERMS, time_schedule
from rooflab.predict.steps import Schedule, TimedStep, schedule_of
from rooflab.predict.work import LINE, Work

Places = Collection[Place] | None
"""The lines that a fix applies to. None stands for all."""


def _repaired_step(step: TimedStep, rule: str | None, places: Places, work: Work) -> TimedStep:
    access, arch, is_here = step.access, work.architecture, places is None or step.place in places
    if access.stream is not None and work.streams[access.stream].allocation is None:
        return TimedStep("alu", step.place, issues=0) if rule == "spills" else step
    if rule == "atomic-fences" and is_here and step.kind in ("fence", "wait"):
        return TimedStep("alu", step.place, issues=0)
    if rule == "bank-conflicts" and is_here:
        return step._replace(access=access._replace(conflict_cycles=0))
    if rule == "uncoalesced" and is_here:
        return step._replace(access=access._replace(lines=access.bytes / LINE, skew=1))
    if rule == "narrow-loads" and step.kind in ("load", "store"):  # Stores are narrow for the same reason as loads.
        share = step.amount / (16 * arch.wave_size)
        return step._replace(issues=share, access=access._replace(lines=access.lines * share))
    if rule == "fp32-dot" and step.dtype in ("fp32", "tf32"):
        return step._replace(amount=step.amount * arch.rates[step.dtype] / arch.rates["fp16"], blocks=0)
    return step


def repaired(work: Work, rule: str | None, places: Places = None) -> Schedule:
    """The steps of `work` after a rule's fix. They stay the same if the fix changes too much to foresee."""
    schedule = schedule_of(work)
    return schedule._replace(steps=tuple(_repaired_step(step, rule, places, work) for step in schedule.steps))


def time_after(
    work: Work, rule: str | None, places: Places, card: Card, constants: Constants, terms: Collection[str] = TERMS
) -> float:
    """Microseconds, once the rule's fix has been made."""
    schedule = repaired(work, rule, places)
    if rule == "uncoalesced":
        streams = (
            each._replace(fetched=min(each.fetched, 1)) if places is None or each.place in places else each
            for each in work.streams
        )
        work = replace(work, streams=tuple(streams))
    if rule == "spills":
        scratch = {number for number, stream in enumerate(work.streams) if stream.allocation is None}
        work = replace(work, asked={at: n for at, n in work.asked.items() if work.accesses[at].stream not in scratch})
    return time_schedule(work, schedule, traffic(work, card, warm=False), card, constants, terms).us
