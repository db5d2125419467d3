"""The advice of `no-matrix-core` is followed to the letter, and must then give a matrix instruction."""

import re

import pytest
import torch
import triton
import triton.language as tl

from rooflab.backends import compile_launches
from rooflab.hardware import AMD_TARGETS

TYPES = {
    "fp16": torch.float16, "bf16": torch.bfloat16, "int8": torch.int8, "ocp": torch.float8_e4m3fn,
    "fnuz": torch.float8_e4m3fnuz, "fp32": torch.float32, "fp64": torch.float64,
}  # fmt: skip


@triton.jit
def one_dot(a, b, c, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr, PRECISION: tl.constexpr):
    rows, columns, depth = tl.arange(0, M)[:, None], tl.arange(0, N), tl.arange(0, K)
    left, right = tl.load(a + rows * K + depth), tl.load(b + depth[:, None] + columns * K)
    product = tl.dot(left, right, input_precision=PRECISION, out_dtype=c.dtype.element_ty)
    tl.store(c + rows * N + columns, product)


def compiled(gpu, dtype, tile, nonkdim, precision):
    operand = torch.empty(4096, dtype=TYPES[dtype], device="meta")
    sums = operand.to({"int8": torch.int32, "fp64": torch.float64}.get(dtype, torch.float32))
    options = {"matrix_instr_nonkdim": nonkdim} if nonkdim else {}
    [launch] = compile_launches(one_dot[(1,)], operand, operand, sums, *tile, precision, gpu=gpu, **options)
    return launch


def advice(gpu, dtype, tile, nonkdim=0, precision="ieee"):
    """The finding, or None if the dot has a matrix instruction."""
    launch = compiled(gpu, dtype, tile, nonkdim, precision)
    findings = [each for each in launch.findings if each.rule == "no-matrix-core"]
    assert launch.error is None and bool(findings) != bool(launch.matrix_instructions)
    return findings[0] if findings else None


def followed(fix, dtype, tile, nonkdim):
    if named := re.search(r"at least (\d+)x(\d+)x(\d+)", fix):
        tile = tuple(map(int, named.groups()))
    return "fp16" if "use fp16" in fix else dtype, tile, 0 if "leave matrix_instr_nonkdim out" in fix else nonkdim


def assert_advice_works(gpu, dtype, tile, nonkdim=0, precision="ieee"):
    finding = advice(gpu, dtype, tile, nonkdim, precision)
    dtype, larger, nonkdim = followed(finding.fix, dtype, tile, nonkdim)
    assert advice(gpu, dtype, larger, nonkdim, precision) is None, finding
    crashes = precision == "tf32" or (gpu, dtype) == ("gfx90a", "bf16")  # With a shorter K, Triton may abort.
    if gpu.startswith("gfx9") and larger[2] > tile[2] and not crashes:  # No shorter K would have done.
        assert not compiled(gpu, dtype, (*larger[:2], larger[2] // 2), nonkdim, precision).matrix_instructions, finding


def test_fp8_needs_a_depth_of_32_with_the_16x16_instruction():
    finding = advice("gfx942", "fnuz", (64, 64, 16), 16)
    assert "the fp8 instruction with matrix_instr_nonkdim=16 is 16x16x32" in finding.message
    assert "at least 64x64x32" in finding.fix and "matrix_instr_nonkdim=32" in finding.fix
    assert advice("gfx942", "fnuz", (64, 64, 16), 32) is None


def test_where_fp32_has_an_instruction_the_tile_is_the_cause():
    assert advice("gfx942", "fp32", (8, 8, 8)).fix == "make the tile at least 16x16x8"


@pytest.mark.parametrize(
    "case",
    [
        ("gfx942", "fnuz", (64, 64, 16), 16), ("gfx942", "int8", (16, 16, 16)), ("gfx950", "ocp", (8, 32, 16)),
        ("gfx90a", "bf16", (32, 32, 2)), ("gfx942", "fp32", (16, 16, 4), 0, "tf32"), ("gfx90a", "fnuz", (8, 8, 8)),
        ("gfx942", "fp64", (32, 32, 4), 32), ("gfx950", "fp16", (4, 64, 16)), ("gfx950", "int8", (32, 32, 8)),
        ("gfx942", "fp16", (16, 16, 16), 8), ("gfx1201", "fp32", (8, 16, 8)), ("gfx1100", "fp16", (32, 32, 1)),
        ("sm_90", "fp32", (16, 16, 16)),
    ],
    ids=str,
)  # fmt: skip
def test_following_the_advice_gives_a_matrix_instruction(case):
    assert_advice_works(*case)


@pytest.mark.wide
@pytest.mark.filterwarnings("ignore:fp8e4b8 is AMD gfx942 specific")
@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("gpu", AMD_TARGETS)
def test_every_type_on_every_target(gpu, dtype):
    cases = [((8, 8, 1), 0), ((32, 32, 1), 0)]
    if gpu.startswith("gfx9"):
        cases += [((8, 32, 1), 16), ((16, 16, 1), 32)]
    for tile, nonkdim in cases:
        assert_advice_works(gpu, dtype, tile, nonkdim)
