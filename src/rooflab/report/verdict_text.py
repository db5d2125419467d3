"""The verdict of `inspect` and `emulate` in words: what it rests on, and what was not checked."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from rooflab.backends.base import Settings, is_emulated
from rooflab.backends.events import Run, is_stop
from rooflab.checks.rules import SEVERITIES
from rooflab.emulator.instructions.sums import is_modelled
from rooflab.isa.places import display_path
from rooflab.launch import Launch
from rooflab.report.table import Table
from rooflab.verdict import Entry, Outcome

_LISTED, _MOST_LINES, _MOST_EXPLANATIONS = 5, 10, 24
_SHOWN_ELSEWHERE = ("finding", "kernel left out", "explanation")
_STOPS: dict[str, str] = {"failed": "failed", "unchecked": "incomplete"}
_TESTS = {
    "test": "passed", "test without a launch": "passed without a launch", "skipped test": "skipped",
    "expected failure": "failed as expected",
}  # fmt: skip


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 'es' if noun.endswith('ch') else 's'}"


def _some(items: Iterable[str]) -> str:
    distinct = list(dict.fromkeys(items))
    return ", ".join(distinct[:_LISTED]) + (f" and {len(distinct) - _LISTED} more" if len(distinct) > _LISTED else "")


def _lines(entries: Sequence[Entry], label: str) -> list[str]:
    lines = [f"{label}{entry}" for entry in entries[:_MOST_LINES]]
    return lines + [f"{label}{len(entries) - _MOST_LINES:,} more, in --json."] * (len(entries) > _MOST_LINES)


def _basis(account: Sequence[Entry], launches: Sequence[Launch], settings: Settings) -> Iterator[str]:
    """What the verdict rests on, besides the number of launches."""
    if configs := {
        (each.kernel, repr(each.autotune["config"])) for each in launches if each.autotune and each.counters
    }:
        yield _counted(len(configs), "configuration")
    if (ran := [each for each in launches if each.counters]) and not settings.emulate:
        checked, total = sum(each.programs_checked for each in ran), sum(math.prod(each.grid or ()) for each in ran)
        yield f"{checked:,} of {_counted(total, 'program' if ran[0].triton else 'block')} checked"
    if lines := {line.place for each in launches for line in each.observed.unchecked}:
        yield f"{_counted(len(lines), 'line')} unchecked"
    if accepted := {each for launch in launches for each in launch.accepted}:
        yield f"{_counted(len(accepted), 'finding')} ignored by a comment"
    tests = Counter(_STOPS.get(each.status, _TESTS[each.kind]) for each in account if each.kind in _TESTS)
    if tests:
        yield f"of {_counted(tests.total(), 'test')}, " + ", ".join(
            f"{tests[how]:,} {how}" for how in (*_STOPS.values(), *_TESTS.values()) if tests[how]
        )


def _matrix_sums(launches: Sequence[Launch]) -> Iterator[str]:
    """Which launches' matrix instructions added as the card does."""
    exact, fast = ([each for each in launches if each.matrix_sums == how] for how in ("exact", "fast"))
    if unmodelled := [each.gpu for each in fast if not is_modelled(each.architecture)]:
        yield f"The last bits of matrix sums may differ from the card's: no model of {_some(unmodelled)} is published."
    if fast := [each for each in fast if is_modelled(each.architecture)]:
        where = f"{_counted(len(fast), 'launch')} ({_some(each.kernel for each in fast)})"
        others = f", and from those of the {len(exact):,} with exact sums" * bool(exact)
        yield (
            f"Matrix sums were fast in {where}: their last bits may differ from the card's{others}. "
            "`--matrix-sums exact` adds as the card does, more slowly."
        )
    elif exact:
        yield f"Matrix sums were exact in {_counted(len(exact), 'launch')}, by the published model of the card."


def _scope(account: Sequence[Entry], runs: Sequence[Run], settings: Settings, reads: Sequence[str]) -> Iterator[str]:
    """What the command does not check, by design."""
    launches = [launch for run in runs for launch in run.launches]
    if settings.emulate and any(each.counters for each in launches):
        yield f"The machine code from {launches[0].request.made_by} was emulated on the CPU; nothing ran on a GPU."
        yield from _matrix_sums(launches)
    elif launches and not settings.emulate:
        compiler = launches[0].request.made_by
        yield f"The kernels were compiled with {compiler}; no values were computed (`rooflab emulate` does that)."
    if foreign := [run.gpu.id for run in runs if not is_emulated(run.gpu)]:
        yield f"There is no dry run for {_some(foreign)}, so no counters, no sanitizer and no prediction."
    lines = [line for each in launches for line in each.observed.unchecked if line.kind in ("unknown", "sampled")]
    if places := [f"{display_path(line.place.file)}:{line.place.line}" for line in lines]:
        yield f"The dry run left {_some(places)} unchecked: `rooflab emulate` checks those."
    if reads:
        what = "Times" if settings.emulate else "Values and times"
        yield f"{what} read at {_some(reads)} were placeholders: they prove nothing."
    others = [each.text for each in account if each.kind == "kernel left out"]
    others += [each.kernel for each in launches if settings.kernels and each.kernel not in settings.kernels]
    if others:
        yield f"--kernel left out {_some(sorted(others))}{', except for any error' * settings.emulate}."


def explanation_tables(explanations: Sequence[str]) -> Iterator[Table]:
    if explanations:
        more = len(explanations) - _MOST_EXPLANATIONS
        yield Table([], notes=[*explanations[:_MOST_EXPLANATIONS], *[f"And {more:,} more: see --json."] * (more > 0)])


def verdict_table(
    outcome: Outcome,
    account: Sequence[Entry],
    runs: Sequence[Run],
    settings: Settings,
    findings: Sequence[Mapping[str, Any]],
    reads: Sequence[str],
    has_baseline: bool,
) -> Table:
    launches = [launch for run in runs for launch in run.launches]
    counts = Counter(each["severity"] for each in findings if each.get("new", True))
    tally = ", ".join(_counted(counts[severity], severity) for severity in SEVERITIES)
    known = f", beside {len(findings) - counts.total()} in the baseline" if has_baseline else ""
    basis = "; ".join([f"in {_counted(len(launches), 'launch')}", *_basis(account, launches, settings)])

    # The findings have blocks of their own, and tests that did not fail are only counted.
    told = [each for each in account if each.kind not in _SHOWN_ELSEWHERE and each.status != "checked"]
    told = [each for each in told if each.kind == "test" or each.kind not in _TESTS]
    stops = [each for each in told if is_stop(each)]
    unchecked = [each for each in told if each.status == "unchecked" and not is_stop(each)]
    # Where a refusal stopped the code, the stop's line repeats it.
    unchecked = [each for each in unchecked if all(each.text != stop.refusal for stop in stops)]
    notes = [
        *_lines([each for each in told if each.status == "failed"], "It failed: "),
        *_lines([each for each in stops if each.status == "unchecked"], "It stopped early: "),
        *_lines(unchecked, "Not checked: "),
        *_lines([each for each in told if each.status == "named"], "Note: "),
        *_scope(account, runs, settings, reads),
    ]
    return Table([], title=f"{outcome.capitalize()}: {tally}{known}, {basis}.", notes=notes)
