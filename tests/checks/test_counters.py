import numpy as np
import pytest
import torch
import triton
import triton.language as tl

from rooflab.backends import compile_launches, emulated
from rooflab.checks import banks
from rooflab.hardware.architectures import ARCHITECTURES

# rocprof's count on an MI300X for 64 reads by one wave, lane i at i × stride bytes. By the read's bytes, from a stride
# of as many, doubling. Published in nod-ai/amd-shark-ai, docs/empirical-lds/cdna3info.md.
MEASURED_CONFLICTS = {
    4: [0, 128, 384, 896, 1920, 3968, 3968, 3968],
    8: [0, 256, 768, 1792, 3840, 3840, 3840],
    16: [0, 512, 1536, 3584, 3584, 3584],
}


@pytest.mark.parametrize("size", MEASURED_CONFLICTS)
def test_conflicts_equal_those_measured_on_an_mi300x(size):
    lanes, expected = np.arange(64)[None], MEASURED_CONFLICTS[size]
    found = [
        banks.cycles(ARCHITECTURES["gfx942"], lanes * (size << n), lanes >= 0, size, False)
        for n in range(len(expected))
    ]
    assert [64 * conflicts for _, conflicts in found] == expected


@triton.jit
def matmul(a_ptr, b_ptr, c_ptr, N, K):
    rows, columns = tl.program_id(0) * 64 + tl.arange(0, 64), tl.program_id(1) * 64 + tl.arange(0, 64)
    a_ptrs, b_ptrs = a_ptr + rows[:, None] * K + tl.arange(0, 32), b_ptr + tl.arange(0, 32)[:, None] * N + columns
    total = tl.zeros((64, 64), tl.float32)
    for _ in range(0, K, 32):
        total = tl.dot(tl.load(a_ptrs), tl.load(b_ptrs), total)
        a_ptrs, b_ptrs = a_ptrs + 32, b_ptrs + 32 * N
    tl.store(c_ptr + rows[:, None] * N + columns, total)


def multiply(m, n, k, device):
    tensors = [torch.zeros(shape, dtype=torch.float16, device=device) for shape in [(m, k), (k, n), (m, n)]]
    return lambda: matmul[m // 64, n // 64](*tensors, n, k)


@pytest.mark.parametrize("arch", ["gfx942", "gfx950", "gfx1100", "gfx1201"])
def test_a_dry_run_that_skips_iterations_and_workgroups_counts_what_a_whole_run_does(arch):
    launches = compile_launches(multiply(832, 64, 1920, "meta"), gpu=arch)
    with emulated(arch, launches.append):
        multiply(832, 64, 1920, "cuda")()
    assert launches[0].counters == launches[1].counters
    assert launches[0].counters["waves"] == 13 * 4
    assert launches[0].counters["write_bytes"] == 832 * 64 * 2
    assert launches[0].counters["read_bytes"] == 13 * 2 * 64 * 1920 * 2


@pytest.mark.parametrize("arch", ["gfx942", "gfx1201"])
@pytest.mark.parametrize("shape", [(128, 128, 2**22), (64, 2**14, 2**20)], ids=["buffers", "pointers"])
def test_a_dry_run_counts_a_huge_launch(arch, shape):
    (launch,) = compile_launches(multiply(*shape, "meta"), gpu=arch)
    assert launch.unchecked == ()
    assert launch.counters["flops"] == 2 * np.prod(shape)
    assert [each for each in launch.findings if each.severity == "error"] == []


@triton.jit
def lower_triangle(y_ptr):
    row, column = tl.program_id(0), tl.program_id(1)
    if column < row:
        tl.store(y_ptr + (row * 100 + column) * 256 + tl.arange(0, 256), 0.0)


def test_a_dry_run_counts_half_of_a_triangular_grid():
    (launch,) = compile_launches(lower_triangle[(100, 100)], torch.empty(100, 100, 256, device="meta"), gpu="gfx942")
    assert launch.counters["write_bytes"] == pytest.approx(100 * 99 / 2 * 1024, rel=0.05)


@triton.jit
def strided_copy(x_ptr, y_ptr, LOAD_STEP: tl.constexpr, STORE_STEP: tl.constexpr):
    offsets = tl.program_id(0) * 256 + tl.arange(0, 256)
    tl.store(y_ptr + offsets * STORE_STEP, tl.load(x_ptr + offsets * LOAD_STEP))


@pytest.mark.parametrize(
    ("steps", "argument"), [((32, 1), "x_ptr"), ((1, 32), "y_ptr"), ((2, 1), None), ((1, 1), None)]
)
def test_only_widely_scattered_lanes_are_uncoalesced(findings, steps, argument):
    found = findings(lambda *x: strided_copy[(8,)](*x, *steps), torch.zeros(2**16), torch.zeros(2**16))
    assert (argument in found["uncoalesced"].message) if argument else found == {}


@triton.jit
def look_up(x_ptr, y_ptr, STEP: tl.constexpr):
    offsets = tl.arange(0, 2048)
    x = tl.load(x_ptr + offsets)
    for n in tl.static_range(4):
        x += tl.gather(x, (offsets * STEP + n) % 2048, 0)
    tl.store(y_ptr + offsets, x)


@pytest.mark.parametrize(("step", "rules"), [(8, ["bank-conflicts"]), (0, [])])
def test_bank_conflicts_are_reported_where_they_bound_the_kernel(findings, step, rules):
    found = findings(lambda *x: look_up[(1,)](*x, step), torch.zeros(2048), torch.zeros(2048))
    assert list(found) == rules
    assert all("gather" in each.source for each in found.values())
