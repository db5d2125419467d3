import pytest
import torch

import rooflab
from rooflab.api.experiment import libdevice, tl
from rooflab.models.float32 import ulps

triton = pytest.importorskip("triton")


@pytest.fixture(scope="module")
def tables(executed):
    return executed("wrong_on_amd", gpu="mi300x", mode="compile")


def wrong(rows, tolerance):
    return {(row["arch"], row["variant"]) for row in rows if row["worst"] > tolerance}


def test_the_clamp_is_wrong_on_gfx942_alone(tables):
    assert wrong(tables["fp8"], 1 / 16) == wrong(tables["fp8"], 0.4) == {("gfx942", "as written")}
    assert "error: fp8-range" in tables.text


def test_the_sine_is_right_only_without_fusion(tables):
    assert {variant for _, variant in wrong(tables["sine"], 1e-15)} == {"as written"}


@triton.jit
def sinh_kernel(x_ptr, out_ptr):
    at = tl.program_id(0) * 32 + tl.arange(0, 32)
    tl.store(out_ptr + at, libdevice.sinh(tl.load(x_ptr + at)))


@pytest.mark.parametrize(
    ("gpu", "fused", "least", "most"), [("gfx1201", True, 200, 1000), ("gfx1201", False, 0, 1), ("gfx942", True, 0, 1)]
)
def test_fusion_spoils_sinh_as_the_prose_says(gpu, fused, least, most):
    x, out = torch.linspace(3e-4, 5e-4, 2048), torch.empty(2048)
    assert rooflab.emulate(lambda: sinh_kernel[(64,)](x, out, num_warps=1, enable_fp_fusion=fused), gpu=gpu).passed
    assert least <= ulps(out.numpy(), x.double().sinh().numpy()).max() < most


@pytest.mark.parametrize(("table", "rule"), [("race", "race"), ("overrun", "out-of-bounds")])
def test_the_values_are_right_and_only_the_sanitizer_objects(tables, table, rule):
    assert wrong(tables[table], 1e-6) == set()
    assert {(row["variant"], *row["faults"]) for row in tables[table]} == {("as written", rule), ("fixed",)}


def test_the_real_size_has_one_fault_behind_another(tables):
    assert [row["faults"] for row in tables["sizes"]] == [[], ["grid-too-large"], ["offset-overflow"], []] * 2


def test_the_spare_splits_are_found_unwritten(tables):
    found = {(row["variant"], *row["faults"], row["worst"] is None) for row in tables["splits"]}
    assert found == {("as written", "uninitialized", True), ("fixed", False)}
