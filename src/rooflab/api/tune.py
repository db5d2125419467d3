"""`rooflab.tune`."""

import functools
from collections import Counter
from collections.abc import Sequence

from rooflab.api.bench import Size, listed
from rooflab.files import PathLike
from rooflab.hardware import Device
from rooflab.hardware.target import require_triton
from rooflab.kernels.workload import Config
from rooflab.measure.candidate import Subject
from rooflab.measure.runner import choose_card, require_device
from rooflab.measure.search import DEFAULT, Search, search
from rooflab.measure.stages import results_of
from rooflab.process import TIMEOUT_S, Died
from rooflab.report.table import Report, Table
from rooflab.store.row import Row
from rooflab.store.tunings import Tunings
from rooflab.verdict import Entry, decide

_SHOWN = 8
_COLUMNS = {
    "config": "configuration", "time_us": "µs", "predicted_us": "predicted µs", "predicted_low_us": "from",
    "predicted_high_us": "to", "predicted_bound": "bound by", "speedup": "speedup",
}  # fmt: skip


def as_triton_config(config: Config) -> str:
    """AMD's options go among the constants: `triton.Config` has no keywords for them."""
    keywords = {name: config[name] for name in ("num_warps", "num_stages") if name in config}
    constants = {name: value for name, value in config.items() if name not in keywords}
    return f"triton.Config({', '.join([repr(constants), *(f'{name}={value}' for name, value in keywords.items())])})"


def _conclude(found: Search, title: str, evidence: str, tunings: Tunings | None) -> tuple[Row, Table]:
    """Save a winner among `tunings`, if there are any, and say what happened."""
    dropped = Counter(row["dropped"].partition(": ")[0] for row in found.rows if row["dropped"])
    notes = [f"Dropped {count} of {len(found.rows)}: {why}." for why, count in dropped.most_common(_SHOWN)]
    notes.append(f"{found.reason[0].upper()}{found.reason[1:]}.")
    best = sorted((row for row in found.rows if row["speedup"] and not row["dropped"]), key=lambda row: -row["speedup"])
    winner, saved = found.winner or {}, None
    times = {"time_us": winner.get("time_us"), "default_us": found.default["time_us"]}
    if tunings:
        saved = (
            str(tunings.save(found.dtype, found.shape, winner["config"], size=found.label, **times)) if winner else None
        )
        notes += [
            f"Saved as {saved}; later launches use it." if saved else "Nothing was saved.",
            *tunings.out_of_date(),
        ]
    elif evidence == "modelled" and (verified := [row for row in best if row.get("verified")]):
        notes.append("To paste, verified by emulation, best first. The model may be wrong about their order:")
        notes += [f"    {as_triton_config(row['config'])}," for row in verified]
    elif winner:
        notes += ["To paste:", f"    {as_triton_config(winner['config'])}"]
    shown = [found.default | {"config": DEFAULT, "speedup": 1.0}, *best[:_SHOWN]]
    columns = {key: heading for key, heading in _COLUMNS.items() if any(row.get(key) for row in shown)}
    result = {
        "size": found.label, "dtype": found.dtype, "evidence": evidence, "winner": winner.get("config"), **times,
        "predicted_us": winner.get("predicted_us"), "default_predicted_us": found.default.get("predicted_us"),
        "reason": found.reason, "saved": saved, "configs": found.rows,
        "triton_config": as_triton_config(winner["config"]) if winner and not saved else None,
    }  # fmt: skip
    return result, Table(shown, columns, f"{title} at {found.label} in {found.dtype}, {evidence}", notes)


def tune(
    kernel: PathLike, size: Size | Sequence[Size] | None = None, dtype: str | None = None, device: int | None = None,
    timeout_s: float = TIMEOUT_S, *, gpu: str | None = None,
) -> Report:  # fmt: skip
    """Search launch configurations on the GPU that is here, or by prediction for a `gpu` that is not.

    A built-in kernel's measured winner is saved. Any other is printed.
    """
    subject = Subject.of(kernel)
    require_triton()
    from rooflab.kernels.launch import tunings_of

    card = require_device("tune", device) if gpu is None else choose_card(gpu, device)
    label, evidence = (card.label, "measured") if isinstance(card, Device) else (card.id, "modelled")
    tunings = tunings_of(subject.name, label) if subject.source is None and evidence == "measured" else None
    job = functools.partial(search, subject, listed(size), dtype, card, timeout_s)
    rows, tables, stopped, account = [], [], None, []
    try:
        # Twice the time, so that a compiler that hangs is stopped before the process that waits for it.
        for found in results_of(job, subject, card, 2 * timeout_s):
            row, table = _conclude(found, f"{subject.name} on {card.name}", evidence, tunings)
            rows.append(row)
            tables.append(table)
            account.append(Entry.of("configuration", unchecked=not found.complete))
    except Died as death:
        stopped = str(death)
        tables.append(Table([], title=f"The search stopped at {stopped}"))
    data = {"kernel": subject.name, "gpu": label, "rows": rows, "stopped": stopped}
    return Report(data, tables, decide([*account, Entry.of("process", unchecked=stopped)]))
