"""`rooflab.bench`."""

import functools
from collections.abc import Mapping, Sequence

from rooflab.api.verify import stage_table
from rooflab.files import PathLike
from rooflab.hardware import software_versions
from rooflab.hardware.target import require_triton
from rooflab.measure.benchmark import Bench, verify_and_bench
from rooflab.measure.candidate import Subject
from rooflab.measure.contest import OUT_OF_MEMORY
from rooflab.measure.runner import require_device
from rooflab.measure.stages import failure, first_fault, gather
from rooflab.process import TIMEOUT_S
from rooflab.report.benches import BASELINE_COLUMNS, COLUMNS, PREDICTED_COLUMNS, bench_notes
from rooflab.report.table import Report, Table
from rooflab.store.stamp import stamp
from rooflab.store.tunings import tunings_in_use
from rooflab.verdict import Entry, decide

Size = str | Mapping[str, int]


def listed(size: Size | Sequence[Size] | None) -> list[Size]:
    return [size] if isinstance(size, str | Mapping) else list(size or ["large"])


def bench(
    kernel: PathLike, size: Size | Sequence[Size] | None = None, dtype: str | None = None, device: int | None = None,
    timeout_s: float = TIMEOUT_S,
) -> Report:  # fmt: skip
    """Verify a built-in kernel or a candidate file in `dtype` (bf16), then time it beside its baselines.

    `size` is a name (`large`), axes, `all`, or a list of these.
    """
    subject = Subject.of(kernel)
    require_triton()
    found = require_device("bench", device)
    job = functools.partial(verify_and_bench, subject, listed(size), dtype, found)
    stages, results = gather(job, subject, found, timeout_s)
    rows = [result.row for result in results if isinstance(result, Bench)]
    baselines = [row for result in results if isinstance(result, Bench) for row in result.baselines]
    stopped = failure(stages) or next((str(death) for death in results if not isinstance(death, Bench)), None)
    tables = []
    if first_fault(stages) or any(stage.refused for stage in stages):
        tables.append(stage_table(f"Verification of {subject.name}", stages))
    if rows:
        title = f"{subject.name} in {rows[0]['dtype']} on {found.name}, measured"
        tables.append(Table(rows, COLUMNS, title, bench_notes(rows)))
    if timed := [row for row in baselines if not row["problem"]]:
        tables.append(Table(timed, BASELINE_COLUMNS, "Every baseline"))
    if predicted := [row for row in rows if row.get("predicted_us")]:
        tables.append(Table(predicted, PREDICTED_COLUMNS, "Beside the modelled time of its Triton launches"))
    account = [*(stage.entry() for stage in stages), Entry.of("process", failed=stopped)]
    for row in rows:
        account.append(
            Entry.of("timing", row["problem"] not in (None, OUT_OF_MEMORY), row["problem"] or row.get("busy"))
        )
    outcome = decide(account)
    if stopped or outcome == "incomplete":
        tables.append(Table([], title=f"Not timed: {stopped}" if stopped else "Incomplete: see above."))
    data = {
        "rows": rows, "baselines": baselines, "stages": [stage.row() for stage in stages], "stopped": stopped,
        "environment": stamp({"device": found.name, **software_versions(), "tunings": tunings_in_use()}),
    }  # fmt: skip
    return Report(data, tables, outcome, records=rows)
