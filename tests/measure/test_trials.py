import json
import shutil
import sys
from pathlib import Path

import pytest

import rooflab
from rooflab.api.trial import _append
from rooflab.backends import compile_launches
from rooflab.measure.candidate import load_candidate
from rooflab.measure.trials import reason_to_stop
from rooflab.store.trials import Entry, TrialLog

EXAMPLES = sorted((Path(__file__).parents[2] / "examples" / "softmax").glob("*.py"))
FAST, SLOW = "return x.softmax(-1)", "return right(x)"
OWN = "import torch\ndef make_inputs(): return torch.randn(64)\ndef kernel_fn(x): return "


@pytest.fixture
def trial(candidate, scripted_gpu, cli, monkeypatch):
    """Write a version, and run its trial with these times for it; the best always takes 10 µs."""
    monkeypatch.setattr("rooflab.report.plots.Plot.render", lambda *_: b"")

    def run(body, *times, options=("--size", "tiny"), own=False):
        left = list(times)
        scripted_gpu.time_us = lambda name, *_: left.pop(0) if name == "this version" else 10.0
        run.path = candidate(OWN + body) if own else candidate(softmax=body)
        return cli("trial", run.path, "--json", *(() if own else options))

    return run


def test_a_sequence_of_edits(trial, cli):
    results = [
        trial(SLOW, 10.0), trial(FAST, 5.0, 5.0, options=()), trial(f"# no change\n{FAST}", 5.0),
        trial("return x * 0"), trial("return (", options=()), trial(SLOW, 9.9), trial(SLOW, 20.0),
    ]  # fmt: skip
    assert [(result.status, result.data["verdict"]) for result in results] == [(0, "keep")] * 2 + [(1, "revert")] * 5
    reasons = ["first version", "2.00x faster", "identical machine code", "smoke failed", "not valid Python"]
    for result, reason in zip(results, [*reasons, "within noise", "2.00x slower"], strict=True):
        assert reason in result.data["reason"]
    assert [result.data["stop"] for result in results] == [None] * 6 + ["5 reverts in a row"]
    folder = trial.path.with_suffix(".trials")
    logged = [json.loads(line) for line in (folder / "log.jsonl").read_text(encoding="utf-8").splitlines()]
    assert [entry["time_us"] for entry in logged] == [10, 5, 5, None, None, 9.9, 20]
    assert trial.path.read_bytes() == (folder / "007.py").read_bytes()

    trial.path.write_bytes(b"# never tried")
    assert cli("trial", trial.path, "--restore").status == 0
    assert trial.path.read_bytes() == (folder / "002.py").read_bytes()
    assert (folder / "008.py").read_bytes() == b"# never tried"
    assert trial(SLOW, 20.0).data["trial"] == 9


def test_a_win_must_repeat_and_be_possible(trial):
    trial(SLOW, 10.0)
    assert "within noise" in trial(FAST, 5.0, 10.0).data["reason"]
    assert "impossible" in trial(FAST, 1e-4, 1e-4).data["reason"]


def test_with_no_reference_the_first_version_is_one(trial):
    assert "later versions are checked against this one" in trial("x * 2", 10.0, own=True).data["reason"]
    assert trial("x * 3", own=True).data["reason"].startswith("smoke failed")
    faster = trial("x + x", 5.0, 5.0, own=True).data
    assert faster["verdict"] == "keep" and "no reference, so checked against the first version" in faster["reason"]


def test_what_would_spoil_the_log_is_refused_and_leaves_it_alone(trial, cli):
    assert trial("return x * 0").data["best"] is None
    assert "no version" in cli("trial", trial.path, "--restore").err
    trial(SLOW, 10.0)
    log = TrialLog(trial.path.with_suffix(".trials"))
    assert "have the size tiny, not small" in trial(FAST, options=("--size", "small")).err
    assert "have the dtype bf16, not fp32" in trial(FAST, options=("--dtype", "fp32")).err
    with log.locked():
        assert "another trial is using" in trial(FAST).err
    assert [entry.trial for entry in log.entries()] == [1, 2]
    log.path.write_text(log.path.read_text(encoding="utf-8").replace("10.0", '"ten"'), encoding="utf-8")
    assert "line 2 of" in trial(FAST).err


def test_nothing_is_kept_from_a_busy_gpu_or_a_verification_cut_short(trial, scripted_gpu):
    short = trial("if x.shape[1] == 131:\n    raise torch.OutOfMemoryError()\nreturn right(x)")
    assert (short.status, short.data["verdict"], short.data["outcome"]) == (1, "revert", "incomplete")
    scripted_gpu.busy = True
    busy = trial(SLOW, 10.0)
    assert busy.status == 2 and "busy" in busy.err
    assert len(TrialLog(trial.path.with_suffix(".trials")).entries()) == 1


def test_an_edit_to_an_imported_module_is_refused(trial, candidate, cli, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    helper, body = candidate("SCALE = 1", name="my_scale.py"), "import my_scale\nreturn right(x) * my_scale.SCALE"
    assert trial(body, 10.0).data["verdict"] == "keep"
    helper.write_text("SCALE = 1.0", encoding="utf-8")
    assert "my_scale.py changed since trial 1" in trial(body).err
    restored = cli("trial", trial.path, "--restore")
    assert restored.status == 1 and "put that back yourself" in restored.out


def test_a_released_log_goes_on_and_keeps_its_lines(trial, tmp_path):
    folder = shutil.copytree(Path(__file__).parents[1] / "released" / "kernel.trials", tmp_path / "kernel.trials")
    before = (folder / "log.jsonl").read_bytes()
    assert trial(FAST, 5.0, 5.0, options=()).data["best"] == 3
    assert (folder / "log.jsonl").read_bytes().startswith(before)


@pytest.mark.parametrize(
    ("shares", "advice"),
    [((89, 94), None), ((91, None), "the best is at 91% of the roof"), ((80, 96), "96% of the roof that this GPU")],
)
def test_it_says_to_stop_near_the_roof(shares, advice):
    entries = [
        Entry(1, "keep", "", "mi300x", time_us=1, pct_roof=shares[0], pct_achievable=shares[1]),
        Entry(2, "revert", "", ""),
    ]
    assert advice in reason_to_stop(entries) if advice else reason_to_stop(entries) is None


def test_the_no_op_example_compiles_to_the_same_code_and_the_others_do_not():
    def code(path):
        workload = load_candidate(path)
        [launch] = compile_launches(workload.launcher, gpu="mi300x", **workload.inputs("narrow", "bf16", "meta"))
        return launch.code_hash

    hashes = list(map(code, EXAMPLES))
    assert hashes[1] == hashes[2] and len(set(hashes)) == 4


@pytest.mark.gpu
def test_on_the_gpu_the_examples_get_their_verdicts(tmp_path):
    reports = [rooflab.trial(shutil.copyfile(example, tmp_path / "kernel.py"), "narrow") for example in EXAMPLES]
    assert [report.verdict for report in reports] == ["keep", "keep", "revert", "revert", "revert"]
    for report, reason in zip(reports[1:], ["faster", "identical", "numerical stability", "slower"], strict=True):
        assert reason in report.reason
    assert Path(reports[-1].plot).read_bytes().startswith(b"\x89PNG")


# The "source" is a shell script that prints a row of the trace for each launch, so building it is copying it.
HIPCC = 'cp "$3" "$5" && chmod +x "$5"'
ROCPROFV3 = """mkdir "$5/host" && trace="$5/host/7_kernel_trace.csv" && shift 6
echo '"Kind","Kernel_Name","Start_Timestamp","End_Timestamp"' > "$trace"
echo '"KERNEL_DISPATCH","__amd_rocclr_copyBuffer",0,999000' >> "$trace"
exec "$@" >> "$trace"
"""
LAUNCH = """echo '"KERNEL_DISPATCH","sum_kernel(float const*, float*)",0,'$(($1 * {}))\n"""


def test_a_hip_programs_log_is_replayed_with_rocms_tools(scripted_gpu, tmp_path, monkeypatch):
    for name, text in (("hipcc", HIPCC), ("rocprofv3", ROCPROFV3)):
        (tmp_path / name).write_text(f"#!/bin/sh\n{text}", "utf-8")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    monkeypatch.setattr("rooflab.measure.whole_programs._RUNS", 1)
    row = {"gpu": "mi300x", "evidence": "modelled", "size": "1000", "kernels": {"sum_kernel": 1}, "time_us": 1.0}
    log = TrialLog(tmp_path / "sum.trials", ".hip")
    with log.locked():
        for text in (LAUNCH.format(9), LAUNCH.format(3), LAUNCH.format(3), LAUNCH.format(1) * 2, "exit 3"):
            (tmp_path / "sum.hip").write_text(text := f"#!/bin/sh\n{text}", "utf-8")
            _append(log, text.encode(), "", row | {"verdict": "keep", "reason": ""})
    report = rooflab.trial(tmp_path / "sum.hip", replay=True)
    assert [(each["time_us"], each["reason"].split(":")[0]) for each in report.rows] == [
        (9, "the first version that passes"),
        (3, "3.00x faster than the best"),
        (3, "within noise of the best"),
        (None, "the card launched sum_kernel 2 times, and the modelled trial 1"),
        (None, "the program exited with status 3"),
    ]
    assert not report.ok


def test_a_modelled_log_is_replayed_with_the_cards_own_verdicts(trial, candidate, scripted_gpu):
    modelled = {"kernel": "softmax", "size": "R=32,C=128", "dtype": "bf16", "gpu": "mi300x", "evidence": "modelled"}
    log = TrialLog((path := candidate(softmax=SLOW)).with_suffix(".trials"))
    with log.locked():
        for body, time_us in ((SLOW, 9.0), ("return x * 0", None), (FAST, 3.0)):
            row = modelled | {"time_us": time_us, "verdict": "keep" if time_us else "revert", "reason": ""}
            _append(log, candidate(softmax=body).read_bytes(), "", row)
    before = log.path.read_bytes()
    scripted_gpu.time_us = lambda name, *_: 20.0 if name == "this version" else 10.0
    report = rooflab.trial(path, replay=True)
    assert [(row["trial"], row["modelled"], row["measured"]) for row in report.rows] == [
        (1, "keep", "keep"), (3, "keep", "revert"),
    ]  # fmt: skip
    assert report.ok and log.path.read_bytes() == before
