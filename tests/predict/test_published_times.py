"""The time model is as close to the published times as the manual says. `benchmarks/time_model.py` makes its table."""

import csv
import random
import re
import runpy
from pathlib import Path
from statistics import fmean

import pytest
import triton

from rooflab.backends import compile_launches

ROOT = Path(__file__).parents[2]
LAUNCH = runpy.run_path(str(ROOT / "benchmarks" / "timed_kernels.py"))["launch"]
MANUAL = (ROOT / "book" / "manual" / "predict.md").read_text(encoding="utf-8")
# By the label of each line of the manual's table: its count of rows, mean error and share in the narrow range.
STATED = {
    label: (int(count), int(error) / 100, int(inside) / 100)
    for label, count, error, inside in re.findall(
        r"^\| (.+?) \|.* (\d+) \| \d+% \| (\d+)% \| (\d+)% \|$", MANUAL, re.MULTILINE
    )
}
NARROW_RANGE, TIMER_US = 1.35, {"do_bench": 4.3, "events": 4.0}
with open(ROOT / "data" / "timings.csv", encoding="utf-8", newline="") as file:
    ROWS = list(csv.DictReader(file))
SETS = {row["set"]: [each for each in ROWS if each["set"] == row["set"]] for row in ROWS}
SIZES = [len(rows) for rows in SETS.values()]

on_the_manuals_triton = pytest.mark.skipif(
    "with Triton {}.{}.".format(*triton.__version__.split(".")) not in MANUAL,
    reason=f"the manual's errors are not of Triton {triton.__version__}'s code",
)


def scored(rows):
    """The mean relative error of their predictions, and the share of their published times in the narrow range."""
    errors, inside = [], []
    for row in sorted(rows, key=lambda row: row["config"]):  # The code of one configuration is then decoded once.
        [launch] = compile_launches(LAUNCH, row, gpu=row["gpu"])
        predicted = launch.predicted_warm_us if row["cache"] == "warm" else launch.predicted_us
        published, timer = float(row["time_us"]), TIMER_US.get(row["timer"], 0)
        errors.append(abs((predicted + timer) / published - 1))
        inside.append(predicted / NARROW_RANGE <= published - timer <= predicted * NARROW_RANGE)
    return fmean(errors), fmean(inside)


def over_all_rows(figures):
    """From one figure for each set."""
    return sum(figure * size for figure, size in zip(figures, SIZES, strict=True)) / len(ROWS)


def test_the_headline_is_the_tables_mean_over_all_rows():
    counts, errors, _ = zip(*(STATED[name] for name in SETS), strict=True)
    count, error, _ = STATED["All rows"]
    assert (list(counts), count) == (SIZES, len(ROWS)) and error == round(over_all_rows(errors), 2)
    assert f"is {error:.0%}." in MANUAL.partition("\n## ")[0]
    assert f"{error:.0%} from published times" in (ROOT / "README.md").read_text(encoding="utf-8")


@on_the_manuals_triton
def test_a_sample_of_every_set_has_the_stated_error():
    samples = [random.Random(0).sample(rows, max(3, len(rows) // 8)) for rows in SETS.values()]
    errors, inside = zip(*map(scored, samples), strict=True)
    _, stated_error, stated_inside = STATED["All rows"]
    # The margins are for sampling: 60 rows stand for all, and some sets have only three.
    assert over_all_rows(errors) < stated_error + 0.03 and over_all_rows(inside) > stated_inside - 0.05
    assert [name for name, error in zip(SETS, errors, strict=True) if error > STATED[name][1] + 0.07] == []


@pytest.mark.wide
@on_the_manuals_triton
def test_all_rows_have_the_stated_error():
    errors, inside = zip(*map(scored, SETS.values()), strict=True)
    assert (over_all_rows(errors), over_all_rows(inside)) == pytest.approx(STATED["All rows"][1:], abs=0.01)
    # The table predicts each row from a fit that left it out, so the shipped constants may do better.
    assert [name for name, error in zip(SETS, errors, strict=True) if error > STATED[name][1] + 0.01] == []
