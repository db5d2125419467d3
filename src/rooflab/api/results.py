"""The commands on results: store them, compare them, and read them as a table."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rooflab.errors import MachineError, RooflabError, unknown
from rooflab.files import PathLike, write_atomic
from rooflab.hardware import all_gpus, example_gpu
from rooflab.progress import progress
from rooflab.report.comparison import comparison_tables
from rooflab.report.slowdowns import predicted_changes
from rooflab.report.table import Report, Table
from rooflab.store import Result, Row, load_results
from rooflab.store.compare import DEFAULT_TOLERANCE_PCT, compare_launches, compare_runs
from rooflab.store.export import tidy, to_csv
from rooflab.store.runs import read_inspection, read_run, read_runs, run_files
from rooflab.store.stamp import PACKAGE
from rooflab.store.stored import relative_path, results_folder, store_result
from rooflab.verdict import Entry, decide

if TYPE_CHECKING:
    import pandas as pd


def _collect(source: Path, folder: Path, replace: bool) -> Row:
    result = read_run(source)
    if result is None or not result.storable:
        return {"status": "skipped", "reason": f"{source} has no measured, compiled or emulated rows to store"}
    status, reason = store_result(result, folder, replace)
    return {
        "notebook": result.notebook,
        "gpu": result.gpu,
        "evidence": "measured" if result.measured else "compiled",
        "rows": len(result.rows),
        "status": status,
        "reason": reason and f"{source} is not stored: {reason}",
        "file": None if reason else str(folder / relative_path(result)),
    }


def collect(paths: PathLike | Sequence[PathLike], *, results: PathLike | None = None, replace: bool = False) -> Report:
    """Store executed notebooks, or folders of them, in `results` (default: ./data/results).

    Each of the report's `runs` is stored, unchanged, skipped (nothing to store) or refused, and one refusal does not
    stop the others. `replace` also stores a run that is older, lacks stored rows, or was timed on a busy GPU.
    """
    folder = results_folder(results)
    if PACKAGE in folder.resolve().parents:
        raise RooflabError("the results in the package are read-only; choose a folder of your own with --results")
    given = [paths] if isinstance(paths, str | os.PathLike) else paths
    sources, rows = dict.fromkeys(file for path in given for file in run_files(path)), []
    for source in sources:
        row: Row = {"source": str(source)} | dict.fromkeys(("notebook", "gpu", "evidence", "rows", "status", "file"))
        try:
            rows.append(row | _collect(source, folder, replace))
        except RooflabError as error:
            if len(sources) == 1 or isinstance(error, MachineError):
                raise
            rows.append(row | {"status": "refused", "reason": str(error)})
    notes = [row["reason"] for row in rows if row["reason"]]
    table = Table(rows, ("source", "evidence", "rows", "status", "file"), notes=notes)
    return Report({"runs": rows}, [table], decide(Entry.of("result", row["status"] == "refused") for row in rows))


def _label(gpu: str, rows: Sequence[Row]) -> str:
    """`gpu` as rows spell it: a product's id, a partition or a target."""
    return gpu if any(gpu in (row.get("gpu"), row.get("arch")) for row in rows) else example_gpu(gpu).id


def _rows_of(label: str, rows: Sequence[Row]) -> list[Row]:
    """A row that names no target has that of its product."""
    products = {gpu.id for gpu in all_gpus() if gpu.arch == label}
    return [row for row in rows if row.get("gpu") in (label, *products) or row.get("arch") == label]


def _only(gpu: str | None, *sides: list[Result]) -> Sequence[list[Result]]:
    """Each side with just the rows about `gpu`: a run also compiles for other GPUs than its own."""
    if gpu is None:
        return sides
    label = _label(gpu, [row for side in sides for run in side for row in run.rows])
    return [[replace(run, rows=_rows_of(label, run.rows)) for run in side] for side in sides]


def _compare_runs(old: PathLike, new: PathLike, gpu: str | None, tolerance_pct: float) -> dict[str, Any]:
    (before, failed_old), (after, failed_new) = read_runs(old), read_runs(new)
    before, after = _only(gpu, before, after)
    data = compare_runs([run for run in before if run.rows], after, tolerance_pct)
    if not (data["timings"] or data["compiled"] or failed_new):
        held = [
            ", ".join(sorted({f"{run.notebook} on {run.gpu}{' (quick)' * run.quick}" for run in runs})) or "no result"
            for runs in (before, after)
        ]
        raise RooflabError(
            f"{old} ({held[0]}) and {new} ({held[1]}) have no timed or compiled row in common; "
            "compare runs of the same notebook, GPU and parameters"
        )
    # One file, or fresh runs against the stored results, asks about those runs alone.
    whole = Path(new).is_dir() and run_files(old)[0].suffix == run_files(new)[0].suffix
    missing = [f"NEW has no run of {name}" for name in data["not_rerun"] if whole]
    if busy := sum(row["busy"] for row in data["timings"]):
        missing.append(f"the GPU had other work during {busy} of the timings")
    data["regressions"] += len(failed_new)
    return data | {"failed_old": failed_old, "failed_new": failed_new, "missing": missing}


def _compare_inspections(old: Row, new: Row, gpu: str | None) -> dict[str, Any]:
    before, after = old["launches"], new["launches"]
    if gpu is not None:
        label = _label(gpu, [*before, *after])
        before, after = _rows_of(label, before), _rows_of(label, after)
    if not before:
        raise RooflabError(f"OLD holds no launch{f' for {gpu}' if gpu else ''}, so there is nothing to compare with")
    missing = [
        f"{name} stopped early ({side['stopped']})" if side.get("stopped") else f"{name} is an incomplete report"
        for name, side in (("OLD", old), ("NEW", new))
        if side.get("stopped") or side.get("outcome") == "incomplete"
    ]
    predicted = predicted_changes(before, after, old.get("time_model"), new.get("time_model"))
    data = compare_launches(before, after, is_other_model=predicted is None)
    slower = sum(row["verdict"] == "slower" for row in predicted or ())
    return data | {"regressions": data["regressions"] + slower, "predicted": predicted, "missing": missing}


def compare(
    old: PathLike, new: PathLike, gpu: str | None = None, *, tolerance_pct: float = DEFAULT_TOLERANCE_PCT
) -> Report:
    """Compare executed notebooks, run folders or stored results row by row, or two `inspect --json` files by launch.

    It fails if anything regressed: a slower time or prediction, worse code, a lost row or kernel, or a failed run.
    """
    if not 0 <= tolerance_pct < 1000:
        raise RooflabError(f"the tolerance must be a percentage from 0 to 1000, not {tolerance_pct:g}")
    before, after = read_inspection(old), read_inspection(new)
    if before and after:
        data = _compare_inspections(before, after, gpu)
    elif before or after:
        raise RooflabError(f"only {old if before else new} is from 'rooflab inspect --json'; compare two of one kind")
    else:
        data = _compare_runs(old, new, gpu, tolerance_pct)
    outcome = decide([Entry.of("result", data["regressions"], data["missing"])])
    records = [*data.get("timings", ()), *data["compiled"]]
    return Report(data, comparison_tables(data, tolerance_pct), outcome, records=records)


def _select(paths: Sequence[PathLike], notebook: str | None, folder: PathLike | None) -> list[Result]:
    """The runs under `paths`, or else the stored ones."""
    if folder is not None and not Path(folder).is_dir():
        raise RooflabError(f"{folder} is not a folder; --results takes one that 'rooflab collect' has filled")
    runs = [] if paths else load_results(notebook, folder=folder) or load_results(folder=folder)
    for found, failures in map(read_runs, paths):
        runs += found
        for failure in failures:
            progress(f"left out: {failure}")
    if notebook is not None and runs and notebook not in (names := sorted({run.notebook for run in runs})):
        raise unknown("notebook", notebook, names)
    return [run for run in runs if notebook in (None, run.notebook)]


def results(
    *paths: PathLike, notebook: str | None = None, gpu: str | None = None, results: PathLike | None = None
) -> "pd.DataFrame":
    """One row for each observation, with its stamp: of the stored results, or of the runs under `paths`.

    `gpu` keeps the rows about one GPU or target. `results` is your folder of results (default: ./data/results).
    """
    import pandas as pd

    runs = _select(paths, notebook, results)
    rows = tidy(*_only(gpu, runs))[1]
    if not rows:
        progress("there are no such results; 'rooflab run' and 'rooflab collect' make them")
    return pd.DataFrame(rows, columns=tidy(runs)[0])


def list_results(
    paths: Sequence[PathLike], notebook: str | None, gpu: str | None, results: PathLike | None, csv: str | None
) -> Report:
    """`rooflab results`: one line for each run, or every row as CSV, to the file `csv` or for `-` as the report."""
    if csv and Path(csv).suffix.lower() in (".json", ".ipynb"):
        raise RooflabError(f"--csv would write over {csv}; put the runs to read first, and end with --csv FILE.csv")
    runs = [run for run in _only(gpu, _select(paths, notebook, results))[0] if run.rows]
    data = {"rows": tidy(runs)[1]}
    if csv == "-":
        return Report(data, [Table([], notes=to_csv(runs).splitlines())])
    notes = [] if runs else ["There are no such results; 'rooflab run' and 'rooflab collect' make them."]
    if csv is not None:
        write_atomic(csv, to_csv(runs))
        notes.append(f"Wrote {len(data['rows'])} rows to {csv}.")
    summary = [
        {"notebook": run.notebook, "run for": run.gpu, "evidence": sorted({row["evidence"] for row in run.rows})}
        | {"rows": len(run.rows), "quick": run.quick, "triton": run.triton, "date": run.date[:10] or None}
        for run in runs
    ]
    return Report(data, [Table(summary, notes=notes)])
