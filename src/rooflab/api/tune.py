"""`rooflab.tune`."""

import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from rooflab.api.bench import Size, listed
from rooflab.api.programs import kind_of
from rooflab.api.trial_runs import Asked
from rooflab.api.tune_script import search_script
from rooflab.errors import RooflabError
from rooflab.files import PathLike
from rooflab.hardware import Device, example_gpu
from rooflab.hardware.target import require_triton
from rooflab.kernels.workload import Config
from rooflab.measure.candidate import Subject
from rooflab.measure.runner import Card, choose_card, require_device
from rooflab.measure.search import DEFAULT, Search, search
from rooflab.measure.stages import results_of
from rooflab.predict.constants import SMALLEST_GAIN
from rooflab.process import TIMEOUT_S, Died
from rooflab.report.table import Report, Table
from rooflab.store.row import Row
from rooflab.store.tunings import Tunings
from rooflab.verdict import Entry, decide

_SHOWN, _NAMED = 8, 3
_COLUMNS = {
    "config": "configuration", "time_us": "µs", "predicted_us": "predicted µs", "predicted_low_us": "from",
    "predicted_high_us": "to", "predicted_bound": "bound by", "speedup": "speedup",
}  # fmt: skip


def as_triton_config(config: Config) -> str:
    """AMD's options go among the constants: `triton.Config` has no keywords for them."""
    keywords = {name: config[name] for name in ("num_warps", "num_stages") if name in config}
    constants = {name: value for name, value in config.items() if name not in keywords}
    return f"triton.Config({', '.join([repr(constants), *(f'{name}={value}' for name, value in keywords.items())])})"


def _dropped(rows: Sequence[Row]) -> Iterator[str]:
    by_reason: dict[str, list[Row]] = defaultdict(list)
    for row in (each for each in rows if each["dropped"]):
        by_reason[row["dropped"].partition(": ")[0]].append(row)
    for why, alike in sorted(by_reason.items(), key=lambda each: -len(each[1]))[:_SHOWN]:
        yield f"Dropped {len(alike)} of {len(rows)}: {why}."
        for row in alike[:_NAMED]:
            settings, detail = " ".join(f"{k}={v}" for k, v in row["config"].items()), row["dropped"].partition(": ")[2]
            yield f"    {settings}" + f": {detail}" * bool(detail)
        yield from [f"    and {len(alike) - _NAMED} more: see --json"] * (len(alike) > _NAMED)


def _conclude(found: Search, title: str, evidence: str, tunings: Tunings | None) -> tuple[Row, Table]:
    """Save a winner among `tunings`, if there are any, and say what happened."""
    notes = list(_dropped(found.rows))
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
    if winner and evidence == "modelled" and winner["speedup"] < SMALLEST_GAIN:
        notes.append(f"A predicted gain under {SMALLEST_GAIN:g}x is too close to call.")
    what = f"{title} at {found.label} in {found.dtype}" if found.dtype else f"{found.label} in {title}"
    return result, Table(shown, columns, f"{what}, {evidence}", notes)


def tune(
    kernel: PathLike, size: Size | Sequence[Size] | None = None, dtype: str | None = None, device: int | None = None,
    timeout_s: float = TIMEOUT_S, *, gpu: str | None = None, arguments: Sequence[object] = (),
) -> Report:  # fmt: skip
    """Search launch configurations on the GPU that is here, or by prediction for a `gpu` that is not.

    A built-in kernel's measured winner is saved. Any other is printed. A script is always tuned by prediction: it is
    checked with its `arguments`, and timed with those in the text `size`.
    """
    subject = Subject.of(kernel)
    require_triton()
    from rooflab.kernels.launch import tunings_of

    is_script = subject.source is not None and "kernel_fn" not in subject.source
    if is_script and (dtype or not gpu or kind_of(kernel) or len(listed(size)) > 1):
        how = "a Python script is tuned with --gpu ID, at most one --size, and no --dtype"
        raise RooflabError(f"{kernel} defines no kernel_fn; {how}")
    if arguments and not is_script:
        raise RooflabError(f"{kernel} is no script, so it takes nothing after `--`")
    if gpu is None:
        card: Card = require_device("tune", device)
    else:
        card = example_gpu(gpu) if is_script else choose_card(gpu, device)
    label, evidence = (card.label, "measured") if isinstance(card, Device) else (card.id, "modelled")
    tunings = tunings_of(subject.name, label) if subject.source is None and evidence == "measured" else None
    job = functools.partial(search, subject, listed(size), dtype, card, timeout_s)
    # Twice the time, so that a compiler that hangs is stopped before the process that waits for it.
    searches = results_of(job, subject, card, 2 * timeout_s)
    if is_script and not isinstance(card, Device):
        given, full_size = [str(each) for each in arguments], None if size is None else listed(size)[0]
        searches = search_script(Asked(Path(kernel), card, full_size, None, given, None, timeout_s))
    rows, tables, stopped, account = [], [], None, []
    try:
        for found in searches:
            row, table = _conclude(found, f"{subject.name} on {card.name}", evidence, tunings)
            rows.append(row)
            tables.append(table)
            account.append(Entry.of("configuration", unchecked=not found.complete))
    except Died as death:
        stopped = str(death)
        tables.append(Table([], title=f"The search stopped at {stopped}"))
    data = {"kernel": subject.name, "gpu": label, "rows": rows, "stopped": stopped}
    return Report(data, tables, decide([*account, Entry.of("process", unchecked=stopped)]))
