"""A launch's Prediction, and what each of its findings costs."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from rooflab.checks.rules import Finding, worst_first
from rooflab.hardware.gpu import Gpu
from rooflab.isa.places import Place, display_path
from rooflab.predict.card import Card
from rooflab.predict.constants import CONSTANTS, SPREAD, UNVALIDATED_SPREAD, Constants
from rooflab.predict.model import TERMS, Estimate, estimate
from rooflab.predict.repairs import repaired, time_after
from rooflab.predict.steps import schedule_of
from rooflab.predict.work import ANY_ALLOCATION, Work

AnyResult = TypeVar("AnyResult")

_COSTLIEST_LINES = 5
# Spills stall the loads around them too, so they are named as the bound if they cost this much of the time.
_SPILL_BOUND = 1 / 3
_DOUBTFUL = 0.1
_STRAY = "accesses out of bounds are neither counted nor timed, so fixing them may add time"
# Thresholds for the share of the work that rests on guesses. If the guessed work were never done, the time would fall
# outside the usual range above the second threshold, and outside the wider range above the third.
_GUESSED_FOR_A_NOTE, _GUESSED_FOR_WIDER_RANGE, _GUESSED_FOR_NO_TIME = 0.05, 0.25, 0.55
# These rules' findings are notes where their fix would save less than this share of the launch.
_NOTES_IF_CHEAP, _CHEAP = ("narrow-loads", "uncoalesced", "bank-conflicts"), 0.01


@dataclass(frozen=True)
class Prediction:
    """book/manual/predict.md defines the fields. `work` is what `estimate` takes."""

    floor_us: float | None = None
    predicted_us: float | None = None
    predicted_warm_us: float | None = None
    predicted_low_us: float | None = None
    predicted_high_us: float | None = None
    predicted_bound: str | None = None
    predicted_notes: tuple[str, ...] = ()
    costliest_lines: tuple[dict[str, Any], ...] = ()
    work: Work | None = field(default=None, repr=False, compare=False)


def _saving(finding: Finding, work: Work, card: Card, constants: Constants, us: float) -> float | None:
    places = [Place(finding.file, finding.line)]
    if finding.rule == "narrow-loads" and any(step.kind == "matrix" for step in schedule_of(work).steps):
        return None  # Most of the loss is in how tiles are staged in LDS and pipelined, and the fix changes all that.
    if repaired(work, finding.rule, places) == schedule_of(work):
        return None
    return max(0, us - time_after(work, finding.rule, places, card, constants))


def _priced(finding: Finding, saving: float | None, us: float) -> Finding:
    if finding.rule in _NOTES_IF_CHEAP and saving is not None:
        return replace(finding, cost_us=saving, severity="note" if saving < _CHEAP * us else "warning")
    return replace(finding, cost_us=saving)


def _costliest_lines(work: Work, cold: Estimate) -> Iterator[dict[str, object]]:
    lines: dict[Place, dict[str, float]] = defaultdict(dict)
    for (cause, place), us in cold.shares.items():
        if cause != "launch":
            lines[place][cause] = us
    for place, causes in sorted(lines.items(), key=lambda line: -sum(line[1].values()))[:_COSTLIEST_LINES]:
        us, bound = sum(causes.values()), max(causes, key=causes.__getitem__)
        yield {
            "file": place.file,
            "line": place.line,
            "source": work.source_lines[place],
            "us": us,
            "share": us / cold.us,
            "bound": bound,
        }


def _knows_atomics(work: Work) -> bool:
    """Whether the dry run knew where each atomic goes."""
    atomics = (index for index, each in work.instructions.items() if each.decoded.effect == "atomic")
    streams = (work.accesses[index].stream for index in atomics)
    return all(work.streams[number].allocation != ANY_ALLOCATION for number in streams if number is not None)


def _doubts(work: Work, constants: Constants, spilling: float, queueing: float) -> Iterator[str]:
    """Each reason to widen the range. `spilling` and `queueing` for atomics are shares of the time."""
    arch = work.architecture
    if not constants.is_validated:
        yield f"too few published times validate the model on {arch.family}, so the range is wider"
    elif work.has_matrix and not constants.timed_matrix:
        yield f"no published time validates matrix instructions on {arch.family}, so the range is wider"
    if spilling > _DOUBTFUL:
        yield "too few published times validate the cost of spills, so the range is wider"
    if queueing > _DOUBTFUL and not constants.timed_atomics:
        yield f"no published time validates contended atomics on {arch.family}, so the range is wider"
    elif work.has_atomics and not _knows_atomics(work):
        yield "atomics at unknown addresses are timed as if they were spread evenly, so the range is wider"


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


def predict(work: Work, gpu: Gpu, findings: Sequence[Finding]) -> tuple[Prediction, list[Finding]]:
    """The prediction for any card of the work's target, and the findings with what each costs there."""
    card, constants = Card.of(gpu), CONSTANTS.get(work.architecture.family)
    if not card or not constants:
        return Prediction(predicted_notes=(f"the time model has no figures for the {gpu.name}",), work=work), [
            *findings
        ]
    guessed, guess = _weigh_guesses(work, gpu)
    if guessed > _GUESSED_FOR_NO_TIME:
        notes = (f"{guess}, so no time is predicted; {work.how_to_give_values}",)
        return Prediction(predicted_notes=notes, work=work), [*findings]
    cold = estimate(work, gpu)
    priced = [_priced(each, _saving(each, work, card, constants, cold.us), cold.us) for each in findings]
    spilling = sum(each.cost_us or 0 for each in priced if each.rule == "spills") / cold.us
    doubts, remarks = tuple(_doubts(work, constants, spilling, cold.causes.get("atomics", 0) / cold.us)), list[str]()
    if guessed > _GUESSED_FOR_WIDER_RANGE:
        doubts += (f"{guess}; it was counted, so the range is wider",)
    elif guessed > _GUESSED_FOR_A_NOTE:
        remarks.append(f"{guess}; it was counted")
    if any(each.rule in ("out-of-bounds", "offset-overflow") for each in findings):
        remarks.append(_STRAY)
    spread = UNVALIDATED_SPREAD if doubts else SPREAD
    floor = estimate(work, gpu, terms=()).us
    prediction = Prediction(
        floor_us=floor,
        predicted_us=cold.us,
        predicted_warm_us=estimate(work, gpu, warm=True).us,
        predicted_low_us=max(floor, cold.us / spread),
        predicted_high_us=cold.us * spread,
        predicted_bound="spills" if spilling > _SPILL_BOUND else cold.bound,
        predicted_notes=(*doubts, *remarks),
        costliest_lines=tuple(_costliest_lines(work, cold)),
        work=work,
    )
    return prediction, priced


def predicted(launch: AnyResult, gpu: Gpu) -> AnyResult:
    """A dry-run `launch`, or any Result of `examine`, for another card of its target. The grid stays as it is."""
    old: Any = launch
    prediction, findings = (
        predict(old.prediction.work, gpu, old.findings) if old.prediction.work else (Prediction(), old.findings)
    )
    return replace(old, gpu=gpu.id, prediction=prediction, findings=worst_first(findings))
