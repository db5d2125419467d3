"""`tune` for a script: its costliest Triton kernels, by prediction, with its own check to verify the best."""

import shlex
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from rooflab.api.trial_runs import Asked, check_script, examined, stage_of
from rooflab.backends.base import Settings
from rooflab.backends.runs import Job, run_in_child
from rooflab.checks.rules import REFUSALS
from rooflab.errors import RooflabError
from rooflab.launch import Launch
from rooflab.measure.amounts import Amounts, amounts_of, skipped_data
from rooflab.measure.search import Search
from rooflab.measure.stages import first_fault
from rooflab.measure.varied_script import run_varied
from rooflab.progress import progress
from rooflab.report.inspection import Inspection, inspection
from rooflab.report.totals import made_by
from rooflab.store.row import Row

_LEAST_SHARE, _FINALISTS, _MOST_TRIES = 0.1, 3, 6
_TIMES = ("predicted_us", "predicted_low_us", "predicted_high_us")


def _varied(asked: Asked, arguments: Sequence[str], settings: Settings, *variation: Any) -> Inspection:
    job = Job(run_varied, (Path(asked.path), arguments, *variation))
    return inspection(
        str(asked.path), run_in_child(job, [asked.gpu], settings, asked.timeout_s), settings, False, (), None
    )


def _amounts(launches: Iterable[Launch]) -> Amounts:
    """Their sum, since the configurations of one call do not tell each other's tensors apart."""
    total = Counter[str]()
    for launch in launches:
        total.update(amounts_of([launch.census] if launch.census else []))
    return total


def _row(launches: Sequence[Launch], whole: Amounts) -> Row:
    """For one configuration's launches, over all the script's calls."""
    config = {name: value for name, value in launches[0].autotune["config"].items() if (name, value) != ("num_ctas", 1)}
    row: Row = {"config": config, "time_us": None, "speedup": None, "dropped": None}
    faults = [
        each.rule for launch in launches for each in launch.findings if each.rule == "spills" or each in launch.errors
    ]
    if faults or any(each.predicted_us is None for each in launches):
        causes = (each.rule for launch in launches for each in launch.findings if each.rule in REFUSALS)
        return row | {"dropped": next(iter(faults), None) or next(causes, "no prediction")}
    if what := skipped_data(_amounts(launches), whole):
        return row | {"dropped": f"skips work: beside the default, its launches {what}"}
    times = {name: sum(getattr(each, name) * each.calls for each in launches) for name in _TIMES}
    return row | times | {"predicted_bound": max(launches, key=lambda each: each.predicted_us).predicted_bound}


def _search(asked: Asked, full_size: Sequence[str], kernel: Row, own: Sequence[tuple[Launch, int]]) -> Search:
    name, has_dot = kernel["kernel"], any(each.matrix_instructions for each, _ in own)
    progress(f"compiling the configurations of {name}")
    by_config, whole = defaultdict(list), _amounts(each for each, _ in own)
    settings = Settings(kernels=frozenset([name]), takes_census=True)
    for launch in _varied(asked, full_size, settings, name, has_dot, None).compiled:
        if launch.kernel == name and launch.autotune:
            by_config[repr(launch.autotune["config"])].append(launch)
    default = {key: kernel[key] for key in (*_TIMES, "predicted_bound")} | {"time_us": None}
    rows = [_row(each, whole) for each in by_config.values()]
    found = Search(name, {}, "", default, rows, "the default is predicted to be the fastest", complete=bool(rows))
    ranked, passed = (
        sorted((row for row in rows if not row["dropped"]), key=lambda row: row["predicted_us"]),
        list[Row](),
    )
    for row in ranked:
        row["speedup"] = default["predicted_us"] / row["predicted_us"]
    for row in [each for each in ranked if each["speedup"] > 1][:_MOST_TRIES]:
        progress(f"verifying {row['config']}")
        report = _varied(asked, asked.arguments, Settings(emulate=True), name, has_dot, row["config"])
        if fault := first_fault([stage_of("emulation", report)]):
            row["dropped"], found = (
                f"failed verification: {fault}",
                replace(found, reason="no faster configuration passed"),
            )
        else:
            row["verified"] = True
            if len(passed := [*passed, row]) == _FINALISTS:
                break
    if not passed:
        return found if rows else replace(found, reason="it is launched in a way that tune cannot change")
    gain = f"predicted to be {passed[0]['speedup']:.2f}x as fast as the default"
    return replace(found, winner=passed[0], reason=f"the winner is {gain}, and the script's check passes with it")


def search_script(asked: Asked) -> Iterator[Search]:
    """A Search for each kernel with a tenth of the predicted time. Its `label` is the kernel's name."""
    if fault := first_fault(check_script(asked)[0]):
        raise RooflabError(f"{asked.path} must pass under emulation before it is tuned: {fault}")
    full_size = asked.arguments if asked.size is None else shlex.split(str(asked.size))
    report = examined(asked, Settings(takes_census=True), full_size)
    if fault := first_fault([stage_of("its dry run", report)]):
        raise RooflabError(f"{asked.path} cannot be tuned: {fault}")
    total, made, count = sum(each["predicted_us"] for each in report.kernels), made_by(report), 0
    for kernel in (each for each in report.kernels if each["predicted_us"] >= _LEAST_SHARE * total):
        own = [(launch, calls) for launch, calls in made if launch.kernel == kernel["kernel"]]
        if own[0][0].triton and not kernel.get("operators"):  # Inductor chooses its own configurations.
            count += 1
            yield _search(asked, full_size, kernel, own)
    if not count:
        raise RooflabError(f"{asked.path} launches no Triton kernel of its own that has a predicted time")
