"""Views of an experiment's rows: a grid of one figure for each variant, and a plot of timings."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from rooflab.report.plots import Field, Plot, Row, bars, lines
from rooflab.report.table import MISSING, Table

NOTHING_COMPILED = "Triton is not installed, and no rows are stored for this."
NOTHING_MEASURED = "No GPU is being timed, and no stored measurement applies. Run this notebook on a GPU to get one."
_FAILED = {"compiled": "does not compile", "modelled": "does not compile", "emulated": "fails", "measured": "not timed"}
_MADE = {"emulated": "Emulated, from the code of", "modelled": "Modelled, from a dry run of the code of"}
_RATES = {"tflops": "TFLOP/s (more is better)", "gb_s": "GB/s (more is better)"}


def provenance(rows: Sequence[Row]) -> str:
    """Which compiler made the rows; of measurements, also on what, and whether an AMD card is among them."""
    if not any(row["evidence"] == "measured" for row in rows):
        versions = sorted({row["triton"] for row in rows if row.get("triton")})
        stored = " (stored rows)" if any(row.get("stored") for row in rows) else ""
        how = next((_MADE[row["evidence"]] for row in rows if row["evidence"] in _MADE), "Compiled by")
        compilers = [f"Triton {' and '.join(versions)}"] * bool(versions)
        compilers += dict.fromkeys(row["compiler"] for row in rows if row.get("compiler"))
        return f"{how} {' and '.join(compilers)}{stored}." if compilers else ""
    runs = {}
    for row in rows:
        facts = [f"Triton {row['triton']}" if row.get("triton") else "", row.get("date", "this run")]
        facts += [text for flag, text in (("quick", "a quick run"), ("busy", "on a busy device")) if row.get(flag)]
        if row["evidence"] == "measured" and (row.get("triton") or row["gpu"] not in runs):
            runs[row["gpu"]] = f"{row['gpu']} ({', '.join(filter(None, facts))})"
    has_amd = any(row["evidence"] == "measured" and row["arch"].startswith("gfx") for row in rows)
    control = "" if has_amd else " No AMD card was measured: NVIDIA is a control."
    return f"Measured on {', '.join(runs.values())}.{control}"


def failures(rows: Sequence[Row]) -> list[str]:
    """Each distinct error once, with the variants and the targets that have it."""
    failed: dict[str, list[Row]] = {}
    for row in rows:
        if row.get("error"):
            failed.setdefault(row["error"], []).append(row)
    return [
        " on ".join(", ".join(dict.fromkeys(row[key] for row in group)) for key in ("variant", "arch")) + f": {error}"
        for error, group in failed.items()
    ]


def _spread(rows: Sequence[Row], keys: Sequence[str]) -> Sequence[Row]:
    """A variant that failed has one row in place of several. It stands for each value that the others have."""
    for key in keys:
        known = list(dict.fromkeys(row[key] for row in rows if row[key] is not None)) or [MISSING]
        rows = [{**row, key: each} for row in rows for each in (known if row[key] is None else [row[key]])]
    return rows


def grid(
    rows: Sequence[Row],
    value: str | Callable[[Row], Any],
    title: str,
    *,
    down: Mapping[str, str] | None = None,
    across: str = "variant",
    notes: Sequence[str] = (),
) -> Table:
    """`value` of each row, in a line for each `down` (keys and their headings; the target) and a column an `across`."""
    down = down or {"arch": "target"}
    found: dict[tuple, dict[str, Any]] = {}
    columns = dict(down)
    for row in _spread(rows, [*down, across]):
        line = found.setdefault(tuple(row[key] for key in down), {key: row[key] for key in down})
        column = f"{across}={row[across]}"
        columns[column] = str(row[across])
        if row.get("error"):
            line[column] = _FAILED[row["evidence"]]
        else:
            line[column] = value(row) if callable(value) else row.get(value)
    source = provenance(rows) if rows else NOTHING_COMPILED
    return Table(
        list(found.values()), columns, title, [*filter(None, [source]), *failures(rows), *(notes if rows else ())]
    )


def compiled_table(rows: Sequence[Row], title: str, **columns: str) -> Table:
    """Compiled rows as they are, with these columns after the target and the variant."""
    notes = [provenance(rows) if rows else NOTHING_COMPILED]
    notes += failures(rows)
    notes += [
        f"On {row['arch']}, '{row['variant']}' is the same machine code as '{row['same_code_as']}'."
        for row in rows
        if row.get("same_code_as")
    ]
    return Table(rows, {"arch": "target", "variant": "variant", **columns}, title, notes)


def times_table(predicted: Sequence[Row], measured: Sequence[Row], title: str) -> Table:
    """Each variant's microseconds, in a column for each GPU that was predicted, and for each that was timed."""
    found: dict[str, dict[str, Any]] = {}
    for row in [*predicted, *measured]:
        how, us = ("measured", "time_us") if row["evidence"] == "measured" else ("predicted", "predicted_us")
        line = found.setdefault(row["variant"], {"variant": row["variant"]})
        line[f"{row['gpu']}, {how}"] = "fails" if row.get("error") or row.get("faults") else row.get(us)
    doubts = (f"On {row['gpu']}, {note}." for row in predicted for note in row.get("predicted_notes") or ())
    notes = [provenance(predicted), *failures(predicted), *dict.fromkeys(doubts), provenance(measured)]
    return Table(list(found.values()), None, f"{title}, µs", list(filter(None, notes)) or [NOTHING_COMPILED])


def _caption(rows: Sequence[Row]) -> str:
    """What was timed and where, and which variants share their code or were not timed."""
    if not rows:
        return NOTHING_MEASURED
    sizes = " and ".join(dict.fromkeys(row["size"].replace(",", " ") for row in rows))
    notes = [f"{sizes}, {rows[0]['dtype']}.", provenance(rows)]
    for row in rows:
        if row.get("same_code_as"):
            notes.append(f"On {row['gpu']}, '{row['variant']}' is the same code as '{row['same_code_as']}'.")
        if row.get("error"):
            notes.append(f"On {row['gpu']}, '{row['variant']}' was not timed: {row['error'][:90].rstrip('.')}.")
    if any(row.get("cache") == "warm" for row in rows):
        notes.append("Some inputs were too small to keep out of the cache.")
    for row in rows:
        if row.get("time_us") and row["time_us"] < 10 * (row.get("node_us") or 0):
            notes.append(f"On {row['gpu']}, each kernel in a graph costs {row['node_us']:.1f} µs.")
    return " ".join(dict.fromkeys(notes))


def timing_plot(rows: Sequence[Row], title: str, rate: str = "tflops") -> Plot | Table:
    """A bar of `rate` for each variant and GPU, with the interval of its median."""
    timed = [row for row in rows if row.get("time_us")]
    if not timed:
        return Table([], title=title, notes=[_caption(rows)])

    def at(end: str) -> Callable[[Row], float]:
        return lambda row: row[rate] * row["time_us"] / row[end]

    return bars(
        timed, label="variant", series="gpu", value=rate, interval=(at("high_us"), at("low_us")),
        title=title, x_label=_RATES[rate], note=_caption(rows),
    )  # fmt: skip


def sweep_plot(rows: Sequence[Row], title: str, x: str, x_label: str, series: Field = "gpu") -> Plot | Table:
    """Bandwidth against a setting that doubles from one variant to the next."""
    if not any(row.get("time_us") for row in rows):
        return Table([], title=title, notes=[_caption(rows)])
    return lines(
        rows, x=x, y="gb_s", series=series, log_x=True,
        title=title, x_label=x_label, y_label=_RATES["gb_s"], note=_caption(rows),
    )  # fmt: skip
