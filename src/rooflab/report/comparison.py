"""Showing what `compare` found."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from rooflab.report.slowdowns import change_tables
from rooflab.report.table import Table, format_value
from rooflab.store import Row
from rooflab.store.compare import VERDICTS

_PLACE = ("notebook", "table", "gpu", "case")
_NAMES = {
    "matrix_instruction": "matrix instruction", "matrix_instructions": "matrix instructions", "full_rate": "full rate",
    "lds_bytes": "LDS bytes", "waves_per_simd": "waves/SIMD", "vgprs": "VGPRs", "sgprs": "SGPRs",
    "load_bits": "load bits", "load_widths": "loads by bits", "predicted_us": "predicted µs", "floor_us": "floor µs",
    "predicted_bound": "bound by", "lds_conflict_cycles": "LDS conflict cycles",
    **{unit: f"{unit} instructions run" for unit in ("matrix", "vector", "scalar", "memory", "lds")},
}  # fmt: skip
_NESTED = ("config", "arguments", "counters", "instructions")
_UNSAID = ("code_hash", "limiter", "predicted_warm_us", "predicted_low_us", "predicted_high_us")


def _counted(rows: list[Row]) -> str:
    counts = Counter(row["verdict"] for row in rows)
    return ", ".join(f"{counts[verdict]} {verdict}" for verdict in VERDICTS if counts[verdict])


def _figures(changes: Mapping[str, Any]) -> Iterator[Row]:
    for name, (old, new) in changes.items():
        if name in _NESTED and isinstance(old, dict) and isinstance(new, dict):
            yield from _figures({key: (old.get(key), new.get(key)) for key in old | new})
        elif old != new and name not in _UNSAID:
            yield {
                "figure": _NAMES.get(name, name),
                "old": f"{format_value(old):.40}",
                "new": f"{format_value(new):.40}",
            }


def _code_table(rows: list[Row]) -> Table:
    """A line for each figure that changed, the findings and the predicted time first."""
    place = [*(_PLACE if "notebook" in rows[0] else ("kernel", "gpu", "grid")), "verdict"]
    lines, hidden = list[Row](), 0
    for row in rows:
        figures = [{"figure": rule, "old": "-", "new": "found"} for rule in row.get("new_findings", ())]
        figures += [{"figure": rule, "old": "found", "new": "-"} for rule in row.get("fixed_findings", ())]
        figures += sorted(_figures(row["changes"]), key=lambda each: each["figure"] != _NAMES["predicted_us"])
        if not figures and row["verdict"] in ("same", "changed"):
            hidden += row["verdict"] == "changed"
            continue
        heading = row | {"verdict": ": ".join(filter(None, (row["verdict"], row["reason"])))}
        lines += [(dict.fromkeys(place, "") if at else heading) | each for at, each in enumerate(figures or [{}])]
    notes = [f"Not listed: {hidden} with other machine code but the same figures."] if hidden else []
    kinds = " and ".join(sorted({row["evidence"] for row in rows})).capitalize()
    return Table(lines, [*place, "figure", "old", "new"], f"{kinds}: {_counted(rows)}", notes)


def comparison_tables(data: Mapping[str, Any], tolerance_pct: float) -> list[Table]:
    title = "Environment and parameters" if data["environment"] else "The environments and parameters are the same."
    tables = [*change_tables(data.get("predicted", [])), Table(data["environment"], title=title)]
    if timings := data.get("timings"):
        columns = {name: name for name in _PLACE} | {
            "old_us": "old µs",
            "new_us": "new µs",
            "speedup": "speedup",
            "verdict": "verdict",
        }
        noise = f"'same' is within noise: the intervals overlap, or the medians are within {tolerance_pct:g}%."
        tables.append(Table(timings, columns, f"Measured: {_counted(timings)}", [noise]))
    if data["compiled"]:
        tables.append(_code_table(data["compiled"]))
    notes = [f"{side.upper()}: {reason}" for side in ("new", "old") for reason in data.get(f"failed_{side}", ())]
    lost = data.get("lost", [])
    only_old = [row for row in data.get("only_old", ()) if row not in lost]
    for words, rows in (("Lost", lost), ("Only in OLD", only_old), ("Only in NEW", data.get("only_new", ()))):
        counts = Counter((row["evidence"], row["notebook"], row["gpu"]) for row in rows)
        notes += [f"{words}: {n} {kind} rows of {name} on {gpu}." for (kind, name, gpu), n in counts.items()]
    notes += [f"Incomplete: {reason}." for reason in data["missing"]]
    return [*tables, Table([], notes=[*notes, f"Regressions: {data['regressions'] or 'none'}."])]
