"""The gate, against a baseline that the release before counters wrote."""

import copy
import json
import runpy
from pathlib import Path

import pytest
import triton

import rooflab
from rooflab.report.baseline import Baseline
from rooflab.verdict import Entry

RELEASED = Path(__file__).parents[1] / "released"
OLD = Baseline.read(RELEASED / "baseline.json")
SPILLING, NARROW = OLD.launches


def changed(launch, config=(), **figures):
    launch = copy.deepcopy(launch) | {"code_hash": "other"} | figures
    return launch | {"config": launch["config"] | dict(config)}


def news(*entries, baseline=OLD, **options):
    """What the gate objects to: the rules of new findings, and the kernels that vanished."""
    entries = copy.deepcopy(entries)
    vanished = baseline.judge(entries, **options)
    return [finding["rule"] for entry in entries for finding in entry["findings"] if finding["new"]] + vanished


@pytest.mark.parametrize("config", [{}, {"num_warps": 2}])
@pytest.mark.parametrize(("more", "verdict"), [(1, ["spills"]), (0, []), (-1, [])])
def test_spills_are_new_when_they_grow_whatever_the_configuration(config, more, verdict):
    assert news(changed(SPILLING, config, spills=SPILLING["spills"] + more), NARROW) == verdict


def test_another_compiler_may_spill_a_tenth_more():
    for factor, verdict in ((1.05, []), (1.2, ["spills"])):
        assert news(changed(SPILLING, triton="4.0", spills=SPILLING["spills"] * factor), NARROW) == verdict


def test_a_second_configuration_that_spills_is_new():
    assert news(SPILLING, changed(SPILLING, {"BLOCK": 8192}), NARROW) == ["spills"]


def test_each_dtype_of_one_configuration_is_held_to_its_own_spills():
    old = Baseline([changed(SPILLING, code_hash=str(count), spills=count) for count in (10, 100)], None)
    new = [changed(SPILLING, code_hash=f"new {count}", spills=count) for count in (50, 100)]
    assert news(*new, baseline=old) == ["spills"]


def test_a_kernel_that_vanished_is_named_unless_it_was_not_asked_for():
    assert news(SPILLING) == ["halve on gfx942"]
    assert news(SPILLING, kernels=["normalise"]) == news(archs=["gfx950"]) == []


def test_worse_code_that_no_rule_reports_is_a_regression_unless_its_rule_is_ignored():
    narrower = changed(SPILLING, load_bits=64)
    assert news(narrower, NARROW) == ["regression"]
    assert news(narrower, NARROW, ignored=["narrow-loads"]) == news(narrower, NARROW, ignored=["regression"]) == []


def test_a_stop_is_known_wherever_it_moved_but_not_with_a_new_cause():
    old = Baseline([], "a.py:3: KeyError: 1; test_a failed")
    assert old.has(Entry("script", "unchecked", "a.py:9: KeyError: 1"))
    assert not old.has(Entry("script", "unchecked", "a.py:3: KeyError: 2")) and not old.has(
        Entry("script", "unchecked", "test_a failed; test_b failed")
    )


@pytest.mark.parametrize(
    "damage", [{"launches": [{"kernel": "k"}]}, {"stopped": 3}, {"launches": [NARROW | {"config": 1}]}]
)
def test_a_damaged_baseline_is_refused(tmp_path, damage):
    (tmp_path / "old.json").write_text(json.dumps({"launches": [], "stopped": None} | damage), encoding="utf-8")
    with pytest.raises(rooflab.RooflabError, match="not a baseline"):
        Baseline.read(tmp_path / "old.json")


@pytest.mark.parametrize(
    ("change", "passes"), [({}, True), ({"warps": 8}, True), ({"block": 8192}, False), ({"kernels": 1}, False)]
)
def test_the_gate_on_real_launches(change, passes, tmp_path):
    launch, baseline = runpy.run_path(str(RELEASED / "gated.py"))["launch"], RELEASED / "baseline.json"
    if triton.__version__ != SPILLING["triton"]:
        baseline = tmp_path / "baseline.json"
        baseline.write_text(json.dumps(rooflab.inspect(launch, gpu="mi300x").data), encoding="utf-8")
    assert rooflab.inspect(launch, gpu="mi300x", strict=True, baseline=baseline, **change).ok == passes


def test_a_baseline_of_883323c_still_gates_and_compares(tmp_path):
    launch, baseline = runpy.run_path(str(RELEASED / "gated.py"))["launch"], RELEASED / "883323c" / "baseline.json"
    if triton.__version__ != SPILLING["triton"]:
        pytest.skip("it was recorded with Triton 3.9")
    report = rooflab.inspect(launch, gpu="mi300x", strict=True, baseline=baseline)
    (now := tmp_path / "now.json").write_text(json.dumps(report.data), encoding="utf-8")
    assert report.ok and rooflab.compare(baseline, now).ok

    # A warning that only the refitted model gives is not new. With the same model, it is.
    lacking = json.loads(baseline.read_text(encoding="utf-8"))
    lacking["launches"][1]["findings"] = []
    for model, is_accepted in ((None, True), (report.time_model, False)):
        (old := tmp_path / "old.json").write_text(json.dumps(lacking | {"time_model": model}), encoding="utf-8")
        gate = rooflab.inspect(launch, gpu="mi300x", strict=True, baseline=old, ignore="regression")
        assert gate.ok == is_accepted == (not rooflab.compare(old, now).compiled[0]["new_findings"])
    assert not rooflab.inspect(launch, gpu="mi300x", baseline=baseline, kernels=1).ok
