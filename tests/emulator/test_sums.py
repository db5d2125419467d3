"""Sums within matrix instructions: what cards gave, and which launches add as they do."""

import numpy as np
import pytest
import torch
import triton
import triton.language as tl

import rooflab
from rooflab.backends import emulated
from rooflab.dry import matrix_sums
from rooflab.errors import RooflabError

# A row of A, a column of B, C and the card's result, from tests/fixtures/float_dot of AMD's rocjitsu. The factors are
# in the order of the lanes that hold them.
CAPTURES = {
    "MI300X": (
        "gfx942", "v_mfma_f32_32x32x8_bf16 v[0:15], v[32:33], v[48:49], v[64:79]", 64,
        "c480 4480 bf00 4480 4040 3f80 3f80 c040", "3f80 c480 bf80 bf00 bf80 0000 3a80 c480", 0xBF802000, 0xC97FA039,
    ),
    "MI300X, in sixteen blocks": (
        "gfx942", "v_mfma_f32_4x4x4_16b_f16 v[0:3], v[32:33], v[48:49], v[64:67]", 64,
        "e400 8000 bc01 ba00", "4200 c200 3a00 c200", 0xC4800000, 0xC57FE803,
    ),
    "R9700": (
        "gfx1201", "v_wmma_f32_16x16x16_f16 v[0:7], v[32:35], v[48:51], v[64:71]", 32,
        "c6e1 b1ea d31d 2d4f 4a45 d1f1 3362 c244 4a75 443e 5623 4ec3 57c7 b82e cf34 3660",
        "d36c c886 2f3d 30a3 d070 b2cb 4759 cf27 4ed4 3c97 ae37 b63f 35f0 3a25 b0d8 405a", 0xBF6BA3B9, 0x43DFC44B,
    ),
}  # fmt: skip


def spread(factors, lanes, per_lane):
    dwords = np.array([int(each, 16) for each in factors.split()], "u2").reshape(-1, per_lane).view("u4")
    return dwords.repeat(lanes // len(dwords), 0)


@pytest.mark.parametrize("name", CAPTURES)
def test_a_sum_that_a_card_gave(one_wave, name):
    arch, text, lanes, a, b, c, expected = CAPTURES[name]
    a, b = (spread(each, lanes, 256 // lanes) for each in (a, b))
    assert (one_wave(arch, text, {32: a, 48: b, 64: np.full((lanes, 16), c, "u4")})[:, :4] == expected).all()


def test_cdna2_rounds_after_each_addition_of_a_tree(one_wave):
    """(2^24 + 1) + (1 + 1): the first 1 is lost, and the others are not. A chain gives 2^24, and one rounding + 4."""
    a = spread("6c00 3c00 3c00 3c00" + " 0" * 12, 64, 4)
    found = one_wave("gfx90a", "v_mfma_f32_16x16x16f16 v[0:3], v[32:33], v[32:33], 0", {32: a})
    assert (found[:, :4].view("f4") == 2**24 + 2).all()


def test_fp32_is_a_chain_of_fused_multiply_adds(one_wave):
    a = np.array([4096, 1, 1, 1], "f4").repeat(16)[:, None].view("u4")
    found = one_wave("gfx942", "v_mfma_f32_16x16x4_f32 v[0:3], v32, v32, 1.0", {32: a})
    assert (found[:, :4].view("f4") == 2**24).all()


@triton.jit
def rows_times_matrix(a_ptr, b_ptr, out_ptr, K):
    rows, n = tl.program_id(0) * 32 + tl.arange(0, 32)[:, None], tl.arange(0, 32)
    total = tl.zeros((32, 32), tl.float32)
    for k in range(0, K, 32):
        total = tl.dot(tl.load(a_ptr + rows * K + k + n), tl.load(b_ptr + (k + n[:, None]) * 32 + n), total)
    tl.store(out_ptr + rows * 32 + n, total)


def multiply(a, b):
    a, b, out = a.cuda(), b.cuda(), torch.empty(len(a), 32, device="cuda")
    rows_times_matrix[(len(a) // 32,)](a, b, out, len(b), num_warps=1)
    return out


def factors(rows, depth):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).half() for shape in [(rows, depth), (depth, 32)]]


def methods(launches):
    return [each.entry()["matrix_sums"] for each in launches]


def test_the_size_of_a_launch_decides_whether_it_comes_from_its_grid_or_its_loop():
    most, launches = matrix_sums.MOST_EXACT // 32, []
    with emulated("gfx942", launches.append):
        for rows, depth in [(most // 64, 64), (most // 16, 32), (32, most // 32), (32, most // 32 + 32)]:
            multiply(*factors(rows, depth))
    assert methods(launches) == ["exact", "fast", "exact", "fast"]


@pytest.mark.parametrize(("order", "method"), [((32, 4096), "exact"), ((4096, 32), "fast")])
def test_rows_have_the_same_bits_in_a_small_batch_and_a_large_one(order, method):
    (a, b), launches = factors(4096, 64), []
    with emulated("gfx1100", launches.append):
        first, second = (multiply(a[-rows:].clone(), b)[-32:] for rows in order)
    assert methods(launches) == [method] * 2
    assert torch.equal(first, second)


def test_a_launch_that_is_too_large_to_follow_changes_no_other_and_is_named(monkeypatch):
    def three_launches(a, b):
        return [multiply(a[:rows], b)[:32] for rows in (32, 4096, 32)]

    monkeypatch.setattr(matrix_sums, "MOST_TO_MATCH", matrix_sums.MOST_EXACT)
    report = rooflab.emulate(three_launches, *factors(4096, 64), gpu="gfx942")
    first, large, again = report.result
    assert torch.equal(first, again)
    assert not torch.equal(first, large)
    assert "fast in 1 launch (rows_times_matrix)" in " ".join(str(report).split())


@pytest.mark.parametrize(
    ("gpu", "rows", "asked", "words"),
    [
        ("gfx942", 32, "auto", "sums were exact in 1 launch"),
        ("gfx942", 32, "fast", "sums were fast in 1 launch"),
        ("gfx942", 4096, "exact", "sums were exact in 1 launch"),
        ("gfx950", 32, "exact", "no model of mi355x is published"),
    ],
)
def test_the_report_says_which_sums_were_used(gpu, rows, asked, words):
    report = rooflab.emulate(multiply, *factors(rows, 64), gpu=gpu, matrix_sums=asked)
    assert words in " ".join(str(report).split())


def test_an_unknown_kind_of_sums_is_refused():
    with pytest.raises(RooflabError, match="did you mean exact"):
        rooflab.emulate(multiply, *factors(32, 64), gpu="gfx942", matrix_sums="exakt")
