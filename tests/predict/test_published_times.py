"""The manual's scores are those of the stored predictions, and those are what today's model predicts.

After a change to the model, run `benchmarks/time_model.py --store` and copy its constants and tables.
"""

import json
import random
import runpy
from pathlib import Path
from statistics import fmean, median

import pytest
import triton

from rooflab.backends import compile_launches
from rooflab.errors import MachineError
from rooflab.frontends.hip.toolchain import find_toolchain
from rooflab.predict import published
from rooflab.predict.constants import CONSTANTS, SMALLEST_GAIN, TIMER_US

ROOT = Path(__file__).parents[2]
LAUNCH = runpy.run_path(str(ROOT / "benchmarks" / "timed_kernels.py"))["launch"]
RESULTS = runpy.run_path(str(ROOT / "benchmarks" / "timed_binaries.py"))["results"]
MANUAL = (ROOT / "book" / "manual" / "predict.md").read_text(encoding="utf-8")
ROWS = published.timings()
TRITON_ROWS = [row for row in ROWS if row["compiled_by"]]


def us_of(row, prediction):
    return prediction.predicted_warm_us if row["cache"] == "warm" else prediction.predicted_us


def launched(rows):
    for row in sorted(rows, key=lambda row: row["config"]):  # The code of one configuration is then decoded once.
        [launch] = compile_launches(LAUNCH, row, gpu=row["gpu"])
        yield row, launch


def sample(rows):
    sets = published.grouped(rows, lambda row: row["set"]).values()
    return [row for members in sets for row in random.Random(0).sample(members, max(3, len(members) // 12))]


def test_the_manual_has_the_scores_of_the_stored_predictions():
    for table in published.tables(ROWS):
        assert "\n".join(table) in MANUAL
    assert f"{len(ROWS):,} [published times](#how-good-it-is) is {published.mean_error(ROWS):.0%}" in MANUAL
    assert f"{published.mean_error(ROWS):.0%} from published times" in (ROOT / "README.md").read_text(encoding="utf-8")


def test_the_scores_meet_their_targets():
    assert published.mean_error(ROWS) <= 0.12 and fmean(map(published.is_in_range, ROWS)) >= 0.85
    for name, rows in published.grouped(ROWS, published.architecture_of).items():
        assert CONSTANTS[name].is_validated == (fmean(map(published.is_in_range, rows)) > 0.75)


def test_the_direction_of_a_clear_change_is_predicted():
    gains = [gain for _, gain in published.edits(ROWS)]
    clear = [gain.is_right for gain in gains if gain.is_clear]
    assert len(clear) >= 20 and fmean(clear) >= 0.9
    assert f"{len(gains)} edits" in MANUAL and f"{sum(clear)} of the {len(clear)}" in MANUAL


def test_the_smallest_gain_is_the_first_from_which_nine_in_ten_were_real():
    gains = published.gains(ROWS)

    def real(least):
        return fmean(gain.is_right for gain in gains if gain.predicted >= least)

    assert real(SMALLEST_GAIN - 0.05) < 0.9 <= real(SMALLEST_GAIN)
    edits = [gain for _, gain in published.edits(ROWS) if max(gain.predicted, 1 / gain.predicted) >= SMALLEST_GAIN]
    assert all(gain.is_right for gain in edits) and f"All {len(edits)} edits" in MANUAL


@pytest.mark.wide
def test_this_tritons_code_is_about_as_close_where_its_loops_do_not_spill():
    """The rows are scored with other versions. Those compile a few kernels quite differently, hence the median."""
    errors, stored = [], []
    for row, launch in launched(sample(TRITON_ROWS)):
        looping = (launch.work.instructions[index] for run, times in launch.work.path if times > 1 for index in run)
        if not any(each.decoded.is_scratch for each in looping):
            errors.append(abs((us_of(row, launch) + TIMER_US[row["timer"]]) / float(row["time_us"]) - 1))
            stored.append(abs(published.ratio(row, "fitted_us") - 1))
    assert len(errors) > 30 and median(errors) < median(stored) + 0.04


@pytest.mark.parametrize("choose", [sample, pytest.param(list, marks=pytest.mark.wide)])
def test_the_stored_predictions_of_triton_rows_are_current(choose):
    if not (rows := [row for row in TRITON_ROWS if triton.__version__.startswith(row["compiled_by"])]):
        pytest.skip(f"no row is compiled by Triton {triton.__version__}")
    for row, launch in launched(choose(rows)):
        assert us_of(row, launch) == pytest.approx(float(row["fitted_us"]), rel=0.02), row


def test_the_stored_predictions_of_hip_rows_are_current():
    try:
        tolerance = 0.02 if "22" in find_toolchain().name else 0.3
    except MachineError as error:
        pytest.skip(str(error))
    rows = {json.loads(row["config"])["version"]: row for row in ROWS if row["set"] == "hello-hip"}
    for row in rows.values():
        us = sum(us_of(row, result.prediction) for result in RESULTS(row, None))
        assert us == pytest.approx(float(row["fitted_us"]), rel=tolerance), row
