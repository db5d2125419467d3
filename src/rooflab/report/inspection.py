"""The report of `inspect` and `emulate`: the account of a run, and the tables in their order."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from rooflab.backends.account import idle_kernels, launch_entries
from rooflab.backends.base import Settings, is_emulated
from rooflab.backends.events import Run, is_stop
from rooflab.checks.rules import ABOUT_SPEED
from rooflab.dry.census import Census
from rooflab.errors import RooflabError, unknown
from rooflab.explain.failures import explanation
from rooflab.explain.history import subscripted
from rooflab.explain.parting import first_parting
from rooflab.isa.places import display_path
from rooflab.launch import Launch
from rooflab.predict.constants import MODEL_VERSION
from rooflab.report.baseline import Baseline
from rooflab.report.launches import Listing, finding_blocks, launch_tables, listing
from rooflab.report.ranking import config_blocks, rank, ranking_tables
from rooflab.report.slowdowns import change_tables, predicted_changes
from rooflab.report.table import Report
from rooflab.report.verdict_text import explanation_tables, verdict_table
from rooflab.verdict import Entry, decide

_UNREACHED = "only the launches that it really reaches are seen"


@dataclass(frozen=True, repr=False)
class Inspection(Report):
    """`compiled` holds a Launch for each entry of `launches`, and `results` what a function returned on each GPU.

    `censuses` has one for each call, in order, if the run took them.
    """

    compiled: Sequence[Launch] = ()
    results: Mapping[str, Any] = field(default_factory=dict)
    censuses: Sequence[Census] = ()

    @property
    def result(self) -> Any:
        """What the function returned on the first GPU."""
        return next(iter(self.results.values()))

    def assembly(self, launch: int = 0, only: str = "") -> Listing:
        """The assembly of the launch with this number, beside its source. `only="mfma"` keeps just those names."""
        if launch not in range(len(self.compiled)):
            raise RooflabError(f"there is no launch {launch!r}; they are numbered 0 to {len(self.compiled) - 1}")
        return listing(self.compiled[launch], only)


def _refuse_unknown_kernels(runs: Sequence[Run], kernels: Collection[str], left_out: set[str]) -> None:
    seen = {launch.kernel for run in runs for launch in run.launches} | left_out
    if seen and not any(run.stops for run in runs):
        for kernel in sorted(set(kernels) - seen):
            raise unknown("kernel", kernel, sorted(seen))


def _shown(run: Run, settings: Settings, ignored: Collection[str]) -> Iterator[Launch]:
    for launch in run.launches:
        if settings.emulate:  # Notes are about filling the GPU, which sizes that suit emulation never do.
            launch = replace(launch, findings=tuple(each for each in launch.findings if each.severity != "note"))
        launch = launch.without(ignored)
        if not settings.kernels or launch.kernel in settings.kernels or launch.errors:
            yield launch


def _entries_of(name: str, run: Run, settings: Settings) -> Iterator[Entry]:
    """All but the findings."""
    can_run = is_emulated(run.gpu) and not run.is_only_code
    examined = [entry for launch in run.launches for entry in launch_entries(launch, can_run)]
    for entry in [*run.entries, *examined, *idle_kernels(run.launches)]:
        if is_stop(entry) and not settings.emulate:  # With no values, a check that fails proves nothing.
            entry = replace(entry, status="unchecked")
        yield entry
    if not run.launches:
        yield Entry("result", "unchecked", f"{name} launched no kernel", "" if run.entries else _UNREACHED)
    elif not examined and not any(launch.errors for launch in run.launches):
        yield Entry("result", "unchecked", "no machine code ran", "launch a kernel that compiles, on inputs with work")


def _only_for(entry: Entry, gpus: str) -> str:
    return f"{gpus}: {entry.text}" if entry.kind == "explanation" else f"{entry.text} (for {gpus})"


def _account(name: str, runs: Sequence[Run], settings: Settings) -> list[Entry]:
    """The entries of all the runs, each once. One that only some of the GPUs have names them."""
    gpus: dict[Entry, list[str]] = {}
    for run in runs:
        for entry in dict.fromkeys(_entries_of(name, run, settings)):
            gpus.setdefault(entry, []).append(run.gpu.id)
    return [
        entry if len(ids) == len(runs) or not entry.text else replace(entry, text=_only_for(entry, ", ".join(ids)))
        for entry, ids in gpus.items()
    ]


def _finding_entries(findings: Sequence[Mapping[str, Any]], strict: bool) -> Iterator[Entry]:
    for each in findings:
        is_fault = each["severity"] == "error" or (strict and each["severity"] == "warning")
        if is_fault and each["rule"] != "unsupported-instruction":
            what = f"{each['rule']} at {each['file']}:{each['line']}"
            yield Entry("finding", "failed" if each.get("new", True) else "checked", what, rule=each["rule"])


def _name_tests(records: Sequence[dict[str, Any]], launches: Sequence[Launch], runs: Sequence[Run]) -> None:
    """A finding that arose in pytest's tests gets their names."""
    by_gpu = {run.gpu.id: run for run in runs}
    for record, launch in zip(records, launches, strict=True):
        for shown, finding in zip(record["findings"], launch.findings, strict=True):
            if tests := by_gpu[launch.gpu].tests_with(launch, finding):
                shown["tests"] = tests


def _slowdowns(predicted: Iterable[Mapping[str, Any]], ignored: Collection[str]) -> Iterator[Entry]:
    for row in (each for each in predicted if each["verdict"] == "slower"):
        times = f"{row['new_us']:.3g} µs against {row['old_us']:.3g} on the {row['gpu']}"
        what = f"{row['kernel']} is predicted to be {1 / row['speedup']:.2f}x slower than in the baseline: {times}"
        yield Entry("baseline", "named" if "regression" in ignored else "failed", what, rule="regression")


def _answers(runs: Sequence[Run], settings: Settings) -> Iterator[Entry]:
    """Where the GPUs part after a failure, and each question about an element that no run could answer."""
    failed = [run for run in runs if any(each.status == "failed" for each in run.entries)]
    if failed and settings.questions.samples:
        for other in (run for run in runs if run is not failed[0]):
            if text := first_parting(settings.questions.samples, failed[0].gpu.id, other.gpu.id):
                yield explanation(text)
    answered = {each.rule for run in runs for each in run.entries if each.kind == "explanation"}
    for name, index in settings.questions.who_wrote:
        if (element := subscripted(name, index)) not in answered:
            yield explanation(f"No launch that ran to its end had a parameter with the element `{element}`.")


def _causes(records: Sequence[dict[str, Any]], strict: bool) -> list[dict[str, Any]]:
    """The records as a failed emulation shows them: without advice on speed, unless that is why it failed."""
    return [
        record | {"findings": [each for each in record["findings"] if strict or each["rule"] not in ABOUT_SPEED]}
        for record in records
    ]


def inspection(
    name: str, runs: Sequence[Run], settings: Settings, strict: bool, ignored: Collection[str], old: Baseline | None
) -> Inspection:
    left_out = {each.text for run in runs for each in run.entries if each.kind == "kernel left out"}
    _refuse_unknown_kernels(runs, settings.kernels, left_out)
    launches = [launch for run in runs for launch in _shown(run, settings, ignored)]
    evidence = "emulated" if settings.emulate else "compiled"
    records: list[dict[str, Any]] = [launch.entry() | {"evidence": evidence} for launch in launches]
    _name_tests(records, launches, runs)
    vanished = old.judge(records, ignored, {run.gpu.arch for run in runs}, settings.kernels) if old else []
    findings = [finding for record in records for finding in record["findings"]]

    account = _account(name, runs, settings)
    stopped = "; ".join(each.text for each in account if is_stop(each)) or None
    account = [replace(each, status="named", remedy="") if each.rule in ignored else each for each in account]
    account = [
        replace(each, status="named", remedy="the baseline has this too") if old and old.has(each) else each
        for each in account
    ]
    account += dict.fromkeys(_finding_entries(findings, strict))
    errors = (each for run in runs for launch in run.launches for each in launch.errors if each.rule in ignored)
    account += dict.fromkeys(Entry("option", "named", f"--ignore left out the error {each.rule}") for each in errors)
    for kernel in vanished:
        what = f"the baseline has {kernel}, which is no longer launched"
        account.append(Entry("baseline", "unchecked", what, "record the baseline again if that is meant"))
    predicted = predicted_changes(old.launches, records, old.time_model) if old and not settings.emulate else []
    account += _slowdowns(predicted or (), ignored)
    account += _answers(runs, settings)
    outcome = decide(account)

    reads = list(dict.fromkeys(f"{display_path(file)}:{line}" for run in runs for file, line in run.placeholders))
    has_failed = settings.emulate and outcome == "failed"
    shown = _causes(records, strict) if has_failed else records
    findings = [finding for record in shown for finding in record["findings"]]
    verdict = verdict_table(outcome, account, runs, settings, findings, reads, has_baseline=old is not None)
    ranked, every = rank(records, {run.gpu.id: run.operators for run in runs}), bool(settings.kernels)
    blocks = [each for each in (*config_blocks(ranked), finding_blocks(shown, ranked.calls, every)) if each.rows]
    explanations = [each.text for each in account if each.kind == "explanation"]
    causes = [*blocks, *explanation_tables(explanations)]
    figures = [*ranking_tables(ranked), *launch_tables(records, ranked, every)]
    tables = [*change_tables(predicted), *([*causes, *figures] if has_failed else [*figures, *causes])]
    data = {
        "passed": outcome == "passed",
        "triton": launches[0].triton if launches else None,
        "time_model": MODEL_VERSION,
        "stopped": stopped,
        "placeholders": reads,
        "notes": verdict.notes,
        "explanations": explanations,
        "account": [each.as_dict() for each in account if each.status != "checked"],
        "kernels": ranked.kernels,
        "operators": ranked.operators,
        "launches": records,
    }
    results = {run.gpu.id: run.result for run in runs}
    censuses = [each for run in runs for each in run.censuses]
    return Inspection(data, [*tables, verdict], outcome, launches, results, censuses, records=records)
