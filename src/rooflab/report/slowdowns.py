"""Predicted times of two reports of `inspect`, best configuration against best."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rooflab.predict.constants import MODEL_VERSION, SMALLEST_GAIN
from rooflab.report.table import Table
from rooflab.store.regression import best_against_best

_SHOWN = 12
_COLUMNS = {
    "kernel": "kernel", "gpu": "GPU", "old_us": "old µs", "new_us": "new µs", "speedup": "speedup",
    "verdict": "verdict",
}  # fmt: skip
OTHER_MODEL = "Predicted times are not compared: the reports are from different versions of the time model."


def predicted_changes(
    old: Sequence[Mapping[str, Any]],
    new: Sequence[Mapping[str, Any]],
    old_model: object,
    new_model: object = MODEL_VERSION,
) -> list[dict[str, Any]] | None:
    """None if the two were predicted by different versions of the model."""
    return best_against_best(old, new, SMALLEST_GAIN) if old_model == new_model else None


def change_tables(rows: Sequence[Mapping[str, Any]] | None) -> Iterator[Table]:
    if rows is None:
        yield Table([], title=OTHER_MODEL)
    elif rows:
        notes = [f"'same' is too close to call: the ratio is under {SMALLEST_GAIN:g}."]
        notes += [f"And {len(rows) - _SHOWN} more: see --json."] * (len(rows) > _SHOWN)
        yield Table(rows[:_SHOWN], _COLUMNS, "One call, best configuration against best, modelled", notes)
