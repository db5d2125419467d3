"""bench, tune and trial on a candidate file, with the real child process and the real timer."""

import functools
import importlib
import os
from pathlib import Path

import pytest

import rooflab
from rooflab.hardware import Device, find_gpu
from rooflab.process import in_child

NEGATION = """
import os, torch
def make_inputs(): return torch.randn(64)
def reference(x): return x.neg().neg().neg()
def kernel_fn(x):
    {}
"""
DOUBLING = """
import torch, triton, triton.language as tl
SIZES = {"small": {"n": 1000}, "large": {"n": 2**26}}
BYTES = lambda x: 2 * x.nbytes
@triton.jit
def double(x_ptr, out_ptr, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out_ptr + at, 2 * tl.load(x_ptr + at, at < n), at < n)
def make_inputs(n):
    return torch.randn(n, dtype=torch.bfloat16, device="cuda")
def reference(x):
    return 2 * x
def kernel_fn(x):
    x, out = x.contiguous(), x.new_empty(len(x))
    double[lambda meta: (triton.cdiv(len(x), meta["BLOCK"]),)](x, out, len(x), BLOCK=128)
    return out
TILES = {"BLOCK": [128, 2048]}
"""


@pytest.fixture
def operator_us(monkeypatch):
    """Children get a simulated MI300X, on which every operator takes this long."""
    monkeypatch.syspath_prepend(Path(__file__).parent)
    simulated, gpu = importlib.import_module("simulated_device"), find_gpu("mi300x")
    device = Device(gpu, name=gpu.name, arch=gpu.arch, compute_units=gpu.compute_units)
    monkeypatch.setattr("rooflab.measure.runner.usable_device", lambda _: device)
    monkeypatch.setattr(
        "rooflab.measure.stages.in_child",
        lambda job, *rest: in_child(functools.partial(simulated.run, job, device), *rest),
    )
    return simulated.OPERATOR_US


def test_bench_gives_the_devices_time_for_one_call(operator_us, candidate):
    report = rooflab.bench(candidate(NEGATION.format(f"assert os.getpid() != {os.getpid()}; return -x")))
    [row] = report.rows
    assert report.ok and (row["timer"], row["cache"], row["verdict"]) == ("graph", "warm", "faster")
    assert [row[name] for name in ("low_us", "time_us", "high_us", "node_us")] == pytest.approx([operator_us] * 4)
    assert row["baselines_us"]["reference"] == pytest.approx(3 * operator_us)


def test_trials_are_timed_against_the_best_and_survive_a_crash(operator_us, candidate, monkeypatch):
    monkeypatch.setattr("rooflab.report.plots.Plot.render", lambda *_: b"")
    crash = "__import__('simulated_device').DEVICE.capturing and os._exit(3); return -x"
    reads_back, fast, crashes = (
        rooflab.trial(candidate(NEGATION.format(body))) for body in ("x.sum().item(); return -x", "return -x", crash)
    )
    assert (reads_back.verdict, reads_back.time_us) == ("keep", pytest.approx(3 * operator_us))
    assert "host time included" in reads_back.reason, "a graph cannot capture it, so events time it"
    assert (fast.verdict, fast.speedup) == ("keep", pytest.approx(3))
    assert (crashes.verdict, crashes.reason, crashes.best) == ("revert", "timing: the process exited with status 3", 2)


@pytest.mark.gpu
def test_on_the_gpu_a_file_is_timed_beside_its_baselines(candidate):
    report = rooflab.bench(candidate(DOUBLING.replace("BLOCK=128", "BLOCK=2048")))
    [row] = report.rows
    assert report.ok and list(row["baselines_us"]) == ["reference", "torch.compile"]
    assert (row["timer"], row["cache"], row["bound"]) == ("graph", "cold", "memory")
    assert 0.5 < row["time_us"] / row["baselines_us"]["reference"] < 2, "both only move the same bytes"


@pytest.mark.gpu
def test_on_the_gpu_tune_finds_a_files_better_tile(candidate):
    report = rooflab.tune(candidate(DOUBLING))
    [row] = report.rows
    assert row["winner"], report
    assert (report.ok, row["evidence"], row["winner"]["BLOCK"]) == (True, "measured", 2048)
    assert row["time_us"] < row["default_us"]
