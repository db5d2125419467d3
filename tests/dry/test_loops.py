"""Skipping a loop's iterations, with waves that take different paths through it."""

import pytest
import torch
import triton
import triton.language as tl


def unknown(*shape):
    return torch.empty(shape, dtype=torch.float16, device="meta")


@triton.jit
def row_maxima(x, y, rows):
    """Only the first wave stores, so the others reach the next iteration before it."""
    for row in tl.range(tl.program_id(0), rows, 2, num_stages=2):
        tl.store(y + row, tl.max(tl.load(x + row * 128 + tl.arange(0, 128)).to(tl.float32)))


@pytest.mark.parametrize("arch", ["gfx942", "gfx950", "gfx1201"])
@pytest.mark.parametrize("rows", [301, 5000])
def test_the_waves_of_a_workgroup_skip_the_same_iterations(dry, rows):
    found = dry(row_maxima[(2,)], unknown(rows, 128), unknown(rows), rows)
    assert not found.errors and found.unchecked == () and found.counters["write_bytes"] == 2 * rows


@triton.jit
def product(a, b, c, K):
    m, k, total = tl.arange(0, 256), tl.arange(0, 64), tl.zeros((256, 256), tl.float32)
    for start in range(0, K, 64):
        total = tl.dot(tl.load(a + m[:, None] * K + start + k), tl.load(b + m * K + (start + k)[:, None]), total)
    tl.store(c + m[:, None] * 256 + m, total)


@pytest.mark.parametrize("arch", ["gfx942"])
def test_halves_of_a_workgroup_that_run_a_barrier_apart_skip_the_same_iterations(dry):
    found = dry(product[(1,)], unknown(256, 2**16), unknown(256, 2**16), unknown(256, 256), 2**16, num_warps=8)
    assert found.count("s_setprio"), "this is not the ping-pong schedule"
    assert not found.errors and found.unchecked == () and found.counters["flops"] == 2 * 256 * 256 * 2**16


@triton.jit
def triangle(x, n):
    for row in range(n):
        for column in range(row):
            tl.store(x + column * 64 + tl.arange(0, 64), 0.0)


def test_an_inner_loop_that_grows_is_not_counted_as_it_began(dry):
    found = dry(triangle[(1,)], unknown(3000, 64), 3000, num_warps=1)
    assert found.counters["write_bytes"] == pytest.approx(3000 * 2999 / 2 * 128, rel=0.1) and not found.errors


@triton.jit
def now_and_then(x, y, n):
    for i in range(n):
        tl.store(x + i * 64 + tl.arange(0, 64), 0.0)
        if i % 1000 == 0:
            tl.store(y + i // 1000 * 64 + tl.arange(0, 64), 0.0)


def test_a_branch_that_skipped_iterations_may_take_is_listed(dry):
    assert dry(now_and_then[(1,)], unknown(50_000, 64), unknown(50, 64), 50_000, num_warps=1).kinds == {"sampled"}


@triton.jit
def checkpoints(x, saved, n):
    for i in range(n):
        tl.store(x + i * 64 + tl.arange(0, 64), 0.0)
        if i % 100 == 0:
            tl.store(saved + i // 100 * 64 + tl.arange(0, 64), 0.0)


@pytest.mark.parametrize(("rows", "errors"), [(200, ["out-of-bounds"]), (201, [])])
@pytest.mark.parametrize("warps", [1, 4])
def test_the_last_time_that_a_rare_branch_is_taken_is_checked(dry, rows, errors, warps):
    found = dry(checkpoints[(1,)], unknown(20_050, 64), unknown(rows, 64), 20_050, num_warps=warps)
    assert list(found.errors) == errors and found.counters["write_bytes"] == pytest.approx(20_251 * 128, rel=0.02)
