"""What changed between two sets of runs, or between two reports of `inspect`."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rooflab.store.regression import code_change, pair_launches, reweighed_rules
from rooflab.store.result import Result
from rooflab.store.row import Row, is_observed

# The intervals hold the scatter within one run. Between runs, clocks and buffer addresses move as well.
DEFAULT_TOLERANCE_PCT = 3.0
VERDICTS = ("failed", "vanished", "slower", "worse", "fixed", "faster", "better", "added", "changed", "same")
_REGRESSIONS = VERDICTS[:4]


@dataclass(frozen=True)
class Observation:
    """A row, and the run that it belongs to."""

    run: Result
    row: Row

    @property
    def place(self) -> dict[str, str]:
        key = json.loads(self.run.identity(self.row))
        order = self.run.keys.get(self.row["table"], ())
        words = [
            key[name] if isinstance(key[name], str) else f"{name}={key[name]}"
            for name in order
            if key.get(name) is not None and name not in ("table", "gpu", "evidence")
        ]
        where = {"notebook": self.run.notebook, "table": key["table"], "gpu": key["gpu"]}
        return {**where, "case": " ".join(words), "evidence": key["evidence"]}


def _entries(runs: Iterable[Result]) -> dict[tuple[str, str, int], Observation]:
    """Every row that can change, by what it describes. Of several runs that have a row, the best counts."""
    entries: dict[tuple[str, str, int], Observation] = {}
    for run in sorted(runs, key=lambda run: run.rank, reverse=True):
        seen: Counter[str] = Counter()
        for row in run.rows:
            if is_observed(row):
                identity = run.identity(row)
                seen[identity] += 1
                entries.setdefault((run.notebook, identity, seen[identity]), Observation(run, row))
    return entries


def pair(old: Iterable[Result], new: Iterable[Result]) -> Iterator[tuple[Observation | None, Observation | None]]:
    """Rows of the same experiment on the same GPU. A quick run's timings are never paired with a full run's."""
    before, after = _entries(old), _entries(new)
    for key in before | after:
        first, second = before.get(key), after.get(key)
        if first and second and first.row["evidence"] == "measured" and first.run.quick != second.run.quick:
            yield from ((first, None), (None, second))
        else:
            yield first, second


def _for_same_work(old: Row, new: Row) -> Row:
    """The times of `new`, scaled to the work of `old`: a best rate may be reached by another method the next time."""
    scale = 1.0
    for rate in ("gb_s", "tflops") if old.get("method") != new.get("method") else ():
        figures = [row.get(name) for row in (old, new) for name in (rate, "time_us")]
        if all(isinstance(figure, int | float) and 1e-9 < figure < 1e18 for figure in figures):
            scale = old[rate] * old["time_us"] / (new[rate] * new["time_us"])
    return {name: new.get(name) and new[name] * scale for name in ("time_us", "low_us", "high_us")}


def timing_verdict(old: Row, new: Row, tolerance_pct: float) -> str:
    """`faster` or `slower` if the intervals are apart and the medians differ beyond the tolerance, else `same`."""
    if not (old.get("time_us") and new.get("time_us")):
        return "failed" if old.get("time_us") else "fixed" if new.get("time_us") else "same"
    for verdict, short, long in (("faster", new, old), ("slower", old, new)):
        apart = (short.get("high_us") or short["time_us"]) < (long.get("low_us") or long["time_us"])
        if apart and long["time_us"] > short["time_us"] * (1 + tolerance_pct / 100):
            return verdict
    return "same"


def _timing(old: Observation, new: Observation, tolerance_pct: float) -> Row:
    # The time of a wrong answer, or one that no GPU could give, is no time.
    first, second = ({} if entry.row.get("problem") else entry.row for entry in (old, new))
    times = _for_same_work(first, second)
    before, after = first.get("time_us"), times["time_us"]
    return {
        **new.place,
        "old_us": before,
        "new_us": after,
        "speedup": before / after if before and after else None,
        "verdict": timing_verdict(first, times, tolerance_pct),
        "busy": bool(old.row.get("busy") or new.row.get("busy")),
    }


def _passes(row: Row) -> bool:
    return row.get("passed", True) is True and not row.get("problem")


def _new_faults(old: Row, new: Row) -> list[str]:
    """The rules that only `new` names as errors or warnings, in a column that both have."""
    columns = {"faults", "warnings"} & old.keys() & new.keys()
    before, after = (set(re.findall(r"[\w-]+", str([row[name] or "" for name in columns]))) for row in (old, new))
    return sorted(after - before - {"none"})


def _untimed(old: Observation, new: Observation) -> Row:
    row = new.place | code_change(old.row, new.row)
    if _passes(old.row) and not _passes(new.row):
        return row | {"verdict": "worse", "reason": "no longer passes"}
    if row["verdict"] != "worse" and (gained := _new_faults(old.row, new.row)):
        return row | {"verdict": "worse", "reason": f"new {gained[0]}"}
    return row


def _environment(pairs: Sequence[tuple[Observation, Observation]]) -> list[Row]:
    """Where the runs' stamps and parameters differ, the date aside."""
    found: dict[str, Row] = {}
    for runs in {(id(old.run), id(new.run)): (old.run, new.run) for old, new in pairs}.values():
        before, after = ({**run.parameters, **run.environment, "date": None} for run in runs)
        for name in (name for name in before | after if before.get(name) != after.get(name)):
            row = {"name": name, "old": before.get(name), "new": after.get(name)}
            row = found.setdefault(repr(row), {**row, "gpus": []})
            row["gpus"] = sorted({*row["gpus"], runs[1].gpu})
    return list(found.values())


def _worst_first(rows: Iterable[Row]) -> list[Row]:
    return sorted(rows, key=lambda row: VERDICTS.index(row["verdict"]))


def _regressions(rows: Iterable[Row]) -> int:
    return sum(row["verdict"] in _REGRESSIONS for row in rows)


def compare_runs(old: Sequence[Result], new: Sequence[Result], tolerance_pct: float) -> dict[str, Any]:
    """Row by row. A row is `lost` if `new` ran its notebook for its GPU, and no longer has it."""
    everything = list(pair(old, new))
    pairs = [(before, after) for before, after in everything if before and after]
    timings, compiled = [], []
    for before, after in pairs:
        if "time_us" in before.row | after.row:
            timings.append(_timing(before, after, tolerance_pct))
        else:
            compiled.append(_untimed(before, after))
    rerun = {(run.notebook, run.gpu) for run in new}
    again = pair([run for run in old if (run.notebook, run.gpu) in rerun], new)
    lost = [before.place for before, after in again if before and not after]
    return {
        "regressions": _regressions([*timings, *compiled]) + len(lost),
        "environment": _environment(pairs),
        "timings": _worst_first(timings),
        "compiled": _worst_first(compiled),
        "lost": lost,
        "not_rerun": sorted({f"{run.notebook} on {run.gpu}" for run in old if (run.notebook, run.gpu) not in rerun}),
        "only_old": [before.place for before, after in everything if before and not after],
        "only_new": [after.place for before, after in everything if after and not before],
    }


def _rules(launch: Mapping[str, Any] | None) -> set[str]:
    return {each["rule"] for each in launch["findings"] if each["severity"] != "note"} if launch else set()


def _launch_change(old: Mapping[str, Any] | None, new: Mapping[str, Any] | None, is_other_model: bool) -> Row:
    launch = new or old or {}
    row = {name: launch.get(name) for name in ("kernel", "gpu", "arch", "config", "grid")}
    row |= code_change(old, new) if old and new else {"verdict": "added" if new else "vanished", "reason": None}
    reweighed = reweighed_rules(old, new) if old and new and is_other_model else set()
    before, after = _rules(old) - reweighed, _rules(new) - reweighed
    gained, fixed = sorted(after - before), sorted(before - after if new else ())
    if gained and row["verdict"] != "worse":
        row |= {"verdict": "worse", "reason": f"new {gained[0]}" + ("" if old else ", in an added launch")}
    elif fixed and row["verdict"] in ("same", "changed"):
        row["verdict"] = "better"
    predicted = {
        f"{side}_predicted_us": (each or {}).get("predicted_us") for side, each in (("old", old), ("new", new))
    }
    return {"changes": {}, **row, **predicted, "new_findings": gained, "fixed_findings": fixed, "evidence": "compiled"}


def compare_launches(old: Sequence[Row], new: Sequence[Row], is_other_model: bool = False) -> dict[str, Any]:
    """Launch by launch, for the `launches` of two reports of `inspect`."""
    rows = _worst_first(_launch_change(before, after, is_other_model) for before, after in pair_launches(old, new))
    before, after = (", ".join(sorted({str(launch.get("triton")) for launch in side})) for side in (old, new))
    environment = [{"name": "triton", "old": before, "new": after}] if before != after else []
    return {"regressions": _regressions(rows), "environment": environment, "compiled": rows}
