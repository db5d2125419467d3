"""A launch's prediction fields, and what each of its findings costs."""

import linecache
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any

from rooflab.emulator import Dispatch, Memory, Outcome
from rooflab.hardware.gpu import Gpu
from rooflab.isa.findings import residency, weigh_loads
from rooflab.isa.launch import Finding, Launch
from rooflab.isa.places import Place, display_path
from rooflab.predict.caches import traffic
from rooflab.predict.card import Card
from rooflab.predict.constants import CONSTANTS, SPREAD, UNVALIDATED_SPREAD, Constants
from rooflab.predict.model import TERMS, Estimate, estimate, time_schedule
from rooflab.predict.steps import Schedule, Step, schedule_of
from rooflab.predict.tracing import LINE, work_of
from rooflab.predict.work import Work

_COSTLIEST_LINES = 5
_UNKNOWN: dict[str, Any] = dict.fromkeys(
    ["floor_us", "predicted_us", "predicted_warm_us", "predicted_low_us", "predicted_high_us", "predicted_bound"]
)
# Spills stall the loads around them too, so they are named as the bound if they cost this much of the time.
_SPILL_BOUND = 1 / 3
_SPILL_DOUBT = 0.1
_STRAY = "accesses outside a tensor are neither counted nor timed, so fixing them may add time"
# Shares of the work that rest on guesses. Past the second and the third, the narrow and the wide range would not hold
# if none of that work were done.
_GUESSED_FOR_A_NOTE, _GUESSED_FOR_WIDER_RANGE, _GUESSED_FOR_NO_TIME = 0.05, 0.25, 0.55
_HOW_TO_GIVE_VALUES = (
    "give them in a small integer or boolean tensor that the script makes from real values and no kernel writes, "
    "such as torch.tensor(lengths).cuda()"
)
# These rules' findings are notes where their fix would save less than this share of the launch.
_NOTES_IF_CHEAP, _CHEAP = ("narrow-loads", "uncoalesced", "bank-conflicts"), 0.01


def _repaired(step: Step, rule: str, place: Place | None, work: Work) -> Step:
    """What the fix for a finding at `place` would make of a step."""
    access, arch, is_here = step.access, work.architecture, step.place == place
    if access.stream is not None and work.streams[access.stream].tensor is None:
        return Step("alu", step.place, issues=0) if rule == "spills" else step
    if rule == "atomic-fences" and is_here and step.kind in ("fence", "wait"):
        return Step("alu", step.place, issues=0)
    if rule == "bank-conflicts" and is_here:
        return step._replace(access=access._replace(conflict_cycles=0))
    if rule == "uncoalesced" and is_here:
        return step._replace(access=access._replace(lines=access.bytes / LINE))
    if rule == "narrow-loads" and step.kind in ("load", "store"):  # What narrows the one narrows the other.
        share = step.amount / (16 * arch.wave_size)
        return step._replace(issues=share, access=access._replace(lines=access.lines * share))
    if rule == "fp32-dot" and step.dtype in ("fp32", "tf32"):
        return step._replace(amount=step.amount * arch.rates[step.dtype] / arch.rates["fp16"], blocks=0)
    return step


def repaired(work: Work, rule: str, place: Place | None = None) -> Schedule:
    """The steps of `work` after the fix for a finding. They are the same where the fix changes too much to foresee."""
    schedule = schedule_of(work)
    return schedule._replace(steps=tuple(_repaired(step, rule, place, work) for step in schedule.steps))


def _saving(finding: Finding, work: Work, card: Card, constants: Constants, us: float) -> float | None:
    place = Place(finding.file, finding.line)
    if finding.rule == "narrow-loads" and any(step.kind == "matrix" for step in schedule_of(work).steps):
        return None  # Most of the loss is in how tiles are staged in LDS and pipelined, which the fix changes whole.
    if (schedule := repaired(work, finding.rule, place)) == schedule_of(work):
        return None
    if finding.rule == "uncoalesced":
        streams = (
            each._replace(fetched=min(each.fetched, 1)) if each.place == place else each for each in work.streams
        )
        work = replace(work, streams=tuple(streams))
    if finding.rule == "spills":
        scratch = {number for number, stream in enumerate(work.streams) if stream.tensor is None}
        work = replace(work, asked={at: n for at, n in work.asked.items() if work.accesses[at].stream not in scratch})
    return max(0, us - time_schedule(work, schedule, traffic(work, card, warm=False), card, constants).us)


def _priced(finding: Finding, saving: float | None, us: float) -> Finding:
    if finding.rule in _NOTES_IF_CHEAP and saving is not None:
        return replace(finding, cost_us=saving, severity="note" if saving < _CHEAP * us else "warning")
    return replace(finding, cost_us=saving)


def _costliest_lines(launch: Launch, cold: Estimate) -> Iterator[dict[str, object]]:
    lines: dict[Place, dict[str, float]] = defaultdict(dict)
    for (cause, place), us in cold.shares.items():
        if cause != "launch":
            lines[place][cause] = us
    for place, causes in sorted(lines.items(), key=lambda line: -sum(line[1].values()))[:_COSTLIEST_LINES]:
        source = launch.source_lines.get(place) or linecache.getline(*place).strip()
        us, bound = sum(causes.values()), max(causes, key=causes.__getitem__)
        yield {
            "file": place.file,
            "line": place.line,
            "source": source,
            "us": us,
            "share": us / cold.us,
            "bound": bound,
        }


def _doubts(launch: Launch, constants: Constants, spilling: float) -> Iterator[str]:
    """Each reason to widen the range."""
    arch = launch.architecture
    if not constants.fitted:
        yield f"no published time validates the model on {arch.family}, so the range is wider"
    elif launch.matrix_instructions and not constants.timed_matrix:
        yield f"no published time validates matrix instructions on {arch.family}, so the range is wider"
    if spilling > _SPILL_DOUBT:
        yield "no published time validates the cost of spills, so the range is wider"
    if launch.count("global_atomic", "buffer_atomic", "flat_atomic"):
        yield "atomics are timed as if no two met at one address, so the range is wider"


def _guessed_share(work: Work, gpu: Gpu, instructions: Collection[int]) -> float:
    """The share of the floor or of the time, whichever is more, that these instructions take. Launching is left out."""
    rest, shares = work.without(instructions), []
    for terms in ((), tuple(term for term in TERMS if term != "launch")):
        whole = estimate(work, gpu, terms=terms).us
        shares.append(1 - estimate(rest, gpu, terms=terms).us / whole if whole else 0)
    return max(shares)


def _weigh_guesses(work: Work, gpu: Gpu) -> tuple[float, str]:
    """The share of the work that rests on a dry run's guesses, and a sentence about the guess that decides most."""
    if not work.guesses:
        return 0, ""
    if counts := [guess for guess in work.guesses if guess.is_count]:
        share, place, what = 1.0, counts[0].place, "a loop's count depends on values that the dry run lacks"
    else:
        share = _guessed_share(work, gpu, frozenset().union(*(guess.instructions for guess in work.guesses)))
        largest = max(work.guesses, key=lambda guess: sum(work.asked.get(index, 1) for index in guess.instructions))
        place, what = largest.place, f"values that the dry run lacks decide whether {share:.0%} of the work is done"
    return share, f"{display_path(place.file)}:{place.line}: {what}"


def predicted(launch: Launch, gpu: Gpu) -> Launch:
    """A dry-run `launch` with its prediction for any card of its target. The grid stays as it is."""
    work, card, constants = launch.work, Card.of(gpu), CONSTANTS.get(launch.architecture.family)
    if not work or not card or not constants:
        notes = (f"the time model has no figures for the {gpu.name}",) if work else ()
        return replace(launch, gpu=gpu.id, predicted_notes=notes, costliest_lines=(), **_UNKNOWN)
    guessed, guess = _weigh_guesses(work, gpu)
    if guessed > _GUESSED_FOR_NO_TIME:
        notes = (f"{guess}, so no time is predicted; {_HOW_TO_GIVE_VALUES}",)
        return replace(launch, gpu=gpu.id, predicted_notes=notes, costliest_lines=(), **_UNKNOWN)
    cold = estimate(work, gpu)
    findings = [_priced(each, _saving(each, work, card, constants, cold.us), cold.us) for each in launch.findings]
    spilling = sum(each.cost_us or 0 for each in findings if each.rule == "spills") / cold.us
    doubts, remarks = tuple(_doubts(launch, constants, spilling)), list[str]()
    if guessed > _GUESSED_FOR_WIDER_RANGE:
        doubts += (f"{guess}; it was counted, so the range is wider",)
    elif guessed > _GUESSED_FOR_A_NOTE:
        remarks.append(f"{guess}; it was counted")
    if any(each.rule in ("out-of-bounds", "offset-overflow") for each in findings):
        remarks.append(_STRAY)
    spread = UNVALIDATED_SPREAD if doubts else SPREAD
    floor = estimate(work, gpu, terms=()).us
    return replace(
        launch,
        gpu=gpu.id,
        findings=(),
        floor_us=floor,
        predicted_us=cold.us,
        predicted_warm_us=estimate(work, gpu, warm=True).us,
        predicted_low_us=max(floor, cold.us / spread),
        predicted_high_us=cold.us * spread,
        predicted_bound="spills" if spilling > _SPILL_BOUND else cold.bound,
        predicted_notes=(*doubts, *remarks),
        costliest_lines=tuple(_costliest_lines(launch, cold)),
    ).with_findings(findings)


def observe(launch: Launch, outcome: Outcome, gpu: Gpu, memory: Memory, dispatch: Dispatch) -> Launch:
    """`launch` with its loads weighed by what the run counted, and after a dry run that ended, with its prediction."""
    trace, card, held = outcome.trace, Card.of(gpu), residency(launch, dispatch.warps)
    if outcome.stopped:
        return launch
    launch = weigh_loads(launch, {index: each.read_bytes for index, each in trace.traffic.items()})
    if not trace.path or not held or not held.workgroups:
        return launch
    work = work_of(
        launch.program, trace, memory, dispatch, launch.architecture, held.workgroups, card.xcds if card else 1
    )
    return predicted(replace(launch, work=work), gpu)
