"""Every table and plot follows a reader's edit of a kernel, and a kernel that is broken stops no chapter."""

import re

import pytest
import torch

import rooflab
from rooflab.api.experiment import Experiment, tl

triton = pytest.importorskip("triton")
wide = pytest.mark.wide
CAST = "a, b = a.to(tl.float32), b.to(tl.float32)"


@pytest.fixture
def edited(executed):
    def run(name, old, new):
        tables = executed(name, gpu="rx9070xt" if name == "wmma_v2" else "mi300x", mode="compile", edit=(old, new))
        assert "Measured on" not in tables.text and "(stored rows)" not in tables.text
        return tables

    return run


@pytest.mark.parametrize(
    ("name", "right", "misspelt"),
    [
        pytest.param("dtype_casts", "total = tl.dot(a, b, total)", "total = tl.typo(a, b, total)", marks=wide),
        pytest.param("dtype_casts", "tl.dot(q, k.T)", "tl.typo(q, k.T)", marks=wide),
        pytest.param("wave_sizing", "tl.exp(", "tl.typo(", marks=wide),
        pytest.param("wmma_v2", "tl.dot(a, b.T", "tl.typo(a, b.T", marks=wide),
        pytest.param("wmma_v2", "tl.load(low), ", "tl.typo(low), ", marks=wide),
        ("lane_masks", "tl.where(later_roots != 0", "tl.typo(later_roots != 0"),
        pytest.param("lane_masks", "tl.sum((votes", "tl.typo((votes", marks=wide),
        pytest.param("portable_math", "2 * tl.sigmoid(2 * x)", "2 * tl.typo(2 * x)", marks=wide),
        pytest.param("portable_math", "FORMULA(tl.load(", "FORMULA(tl.typo(", marks=wide),
        ("wrong_on_amd", "tl.clamp(", "tl.typo("),
        pytest.param("lds_banks", "tile.store(gl.load(", "tile.store(gl.typo(", marks=wide),
        pytest.param("lds_banks", "gl.store(out_ptr + rows", "gl.typo(out_ptr + rows", marks=wide),
        pytest.param("predicting_time", "tl.dot(", "tl.typo(", marks=wide),
        pytest.param("hip_waves", "__shfl_up(key", "typo(key", marks=wide),
        pytest.param("hip_wmma", "const float scale =", "const float scale = typo +", marks=wide),
    ],
)
def test_a_broken_kernel_shows_its_cause(edited, name, right, misspelt):
    tables = edited(name, right, misspelt)
    assert re.search(r"line \d+: .*(has no attribute|undeclared identifier) 'typo'", tables.text)
    if name == "wave_sizing":
        assert not re.search(r"num_warps=\d+ .* yes$", tables.text, re.MULTILINE)


@pytest.mark.parametrize(
    ("line", "slowdown"),
    [
        ("pass", 1),
        pytest.param("a, b = a.to(tl.bfloat16), b.to(tl.bfloat16)", 1, marks=wide),
        pytest.param("total = tl.dot(a, b, tl.dot(a, b, total))", 3, marks=wide),
    ],
)
def test_the_casts_cost_is_that_of_the_edited_line(edited, line, slowdown):
    costs = edited("dtype_casts", CAST, line)["costs"]
    at_peak = [row["slowdown"] for row in costs if row["way"] == "at peak rates"]
    assert at_peak == pytest.approx([slowdown] * 7, rel=0.02)
    assert line != "pass" or {row["slowdown"] for row in costs} == {1}


@wide
def test_a_softmax_without_its_sums_has_no_barriers(edited):
    tables = edited("wave_sizing", "e * (1 / tl.sum(e, 1))[:, None]", "x")
    assert {row["barriers"] for row in tables["num_warps"]} == {0}


@wide
def test_double_k_that_reorders_nothing_changes_no_bit(edited):
    assert {row["differ"] for row in edited("wmma_v2", "permute(0, 2, 1, 3)", "permute(0, 1, 2, 3)")["bits"]} == {0}


@wide
def test_arbors_routine_with_the_real_width_is_right_on_wave32(edited):
    rows = edited("lane_masks", "thread % ASSUMED", "thread % LANES")["faults"]
    assert [row["wrong"] for row in rows if (row["lanes"], row["variant"]) == (32, "64 lanes assumed")] == [0]


@wide
def test_a_formula_that_the_model_lacks_is_still_emulated(edited):
    tables = edited("portable_math", "2 * tl.sigmoid(2 * x) - 1", "libdevice.sinh(x) / libdevice.cosh(x)")
    assert max(row["ulps"] for row in tables["tanh_emulated"] if row["arch"] == "gfx942") < 8


@wide
def test_a_barrier_ends_the_race(edited):
    assert not any(row["faults"] for row in edited("wrong_on_amd", "if FIXED:", "if True:")["race"])


@wide
def test_a_transpose_that_does_not_transpose_is_called_wrong(edited):
    tables = edited("lds_banks", "tile.permute((1, 0))", "tile")
    assert re.search(r"gfx942 +wrong +wrong +wrong +0", tables.text)


@wide
def test_an_add_that_skips_a_load_is_predicted_faster(edited, executed):
    before = executed("predicting_time", gpu="mi300x", mode="compile")["set_0"][-1]
    after = edited("predicting_time", " + tl.load(y_ptr + at, at < n)", "")["set_0"][-1]
    assert after["predicted_us"] == pytest.approx(before["predicted_us"] * 2 / 3, rel=0.1)


@triton.jit
def fill_kernel(out_ptr):
    tl.store(out_ptr + tl.program_id(0) * 128 + tl.arange(0, 128), 1.0)


def test_a_tile_that_leaves_the_grid_empty_is_explained():
    def fill():
        out = torch.zeros(64, device="cuda")
        fill_kernel[(len(out) // 128,)](out)

    lab = Experiment(rooflab.Chapter("mine", gpu="mi300x", mode="compile"))
    [row] = lab.emulate("filled", {"large tile": fill}, lambda _: {}, on=["gfx942"])
    assert "no wave executed" in row["error"]


def test_clangs_output_is_shown_once_for_each_error(hip_compiler, capsys):
    def using(name):
        return lambda: torch.cuda._compile_kernel(f"__global__ void fill(int* out) {{ *out = {name}; }}", "fill")

    lab = Experiment(rooflab.Chapter("mine", gpu="mi300x", mode="compile"), hip=True)
    lab.emulate("typos", {"a": using("typo"), "b": using("typo"), "c": using("other")}, dict, on=["gfx942"])
    assert re.findall(r"undeclared identifier '(\w+)'", capsys.readouterr().err) == ["typo", "other"]
