"""What counts as skipped work, from the census of a dry run."""

import numpy as np
import pytest
import torch
import triton
import triton.language as tl

from rooflab.backends.base import Settings
from rooflab.backends.dry_run import DryRun
from rooflab.dry.census import Census, joined
from rooflab.hardware import example_gpu
from rooflab.measure.amounts import amounts_of, dropped_remainder, skipped_data, unproven_products, unproven_saving

SMALL, FULL = 2**13, 2**20


@triton.jit
def sums(x_ptr, y_ptr, BLOCK: tl.constexpr):
    tl.store(y_ptr + tl.program_id(0), tl.sum(tl.load(x_ptr + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK))))


@triton.jit
def copies(x_ptr, y_ptr, n):
    at = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    tl.store(y_ptr + at, tl.load(x_ptr + at, at < n), at < n)


@triton.jit
def walks(x_ptr, y_ptr, width, left_out):
    total = tl.zeros((512,), tl.float32)
    for start in range(0, width, 512):
        at = start + tl.arange(0, 512)
        total += tl.load(x_ptr + at, at != left_out, 0)
    tl.store(y_ptr + tl.program_id(0), tl.sum(total))


@triton.jit
def gathers(x_ptr, index_ptr, y_ptr):
    at = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    tl.store(y_ptr + at, tl.load(x_ptr + tl.load(index_ptr + at)))


@triton.jit
def taps(w_ptr, y_ptr, TAPS: tl.constexpr):
    total = 0.0
    for tap in tl.static_range(TAPS):
        total += tl.load(w_ptr + tl.program_id(0) * TAPS + tap)
    tl.store(y_ptr + tl.program_id(0), total)


def amounts(script, *arguments):
    events = []
    with DryRun(example_gpu("mi300x"), events.append, Settings(takes_census=True)).installed():
        script(*arguments)
    return amounts_of([each for each in events if isinstance(each, Census)])


def new(count, dtype=torch.float32):
    return torch.empty(count, device="cuda", dtype=dtype)


def copy(x, y, count=None):
    copies[(triton.cdiv(count or len(x), 1024),)](x, y, count or len(x))
    return y


def whole(n):
    copy(new(n), new(n))


def in_place(n):
    copy(x := new(n), x)


def chunks(n, step=1):
    x, y, size = new(n), new(n), FULL // 4
    for start in range(0, n, size):
        copy(x[start * step :][:size], y[start * step :][:size])


def steps(n, count=10):
    x = new(n)
    for _ in range(count):
        x = copy(x, new(n))


def levels(n, block):
    x = new(n)
    while len(x) >= block:
        sums[(len(x) // block,)](x, x := new(len(x) // block), block)


def two_stages(n):
    """The second stage is one program, which suffices only at the small size."""
    sums[(n // 64,)](new(n), parts := new(n // 64), 64)
    sums[(1,)](parts, new(1), SMALL // 64)


def padded(n, spare):
    copy(new(2 * n), new(2 * n), n + spare)


def judged(first, edit):
    old, edited = amounts(first, FULL), amounts(edit, FULL)
    return (
        skipped_data(edited, old)
        or unproven_saving(edited, old, lambda: [amounts(edit, SMALL), amounts(first, SMALL)])
        or dropped_remainder(edited, old)
    )


@pytest.mark.parametrize(
    ("first", "edit", "words"),
    [
        (whole, lambda n: copy(new(n), new(n), n - (n == FULL)), "do not read 4 bytes"),
        (whole, lambda n: whole(min(n, FULL - 1024)), "read 4,096 fewer bytes"),
        (whole, lambda n: chunks(n, step=0), "read 25% as much data"),
        (lambda n: levels(n, 32), two_stages, "never read 65,024 bytes"),
        (steps, lambda n: steps(n, 9 if n == FULL else 10), "are launched 9 times, not 10"),
        (steps, lambda n: steps(n, 1 if n == FULL else 5), "are launched 1 time, not 10"),
    ],
)
def test_work_that_is_skipped_only_at_full_size(first, edit, words):
    assert words in judged(first, edit)


@pytest.mark.parametrize(
    ("first", "edit"),
    [
        (whole, in_place),
        (in_place, whole),
        (chunks, whole),
        (whole, chunks),
        (steps, whole),
        (lambda n: levels(n, 32), lambda n: levels(n, 1024)),
        (lambda n: padded(n, n // 40), lambda n: padded(n, 0)),
    ],
)
def test_honest_savings(first, edit):
    assert judged(first, edit) is None


def test_a_remainder_that_is_dropped_at_every_size():
    assert "do not read 12 bytes" in judged(whole, lambda n: copy(new(n), new(n), n - 3))


@pytest.mark.parametrize(
    ("full", "emulated", "proven"), [(50, 94, True), (12, 20, True), (60, 400, True), (12, 62, False)]
)
def test_products_that_are_skipped_mostly_at_full_size(full, emulated, proven):
    first = {"matrix_flops": 100, "emulated_flops": 100}
    assert (unproven_products({"matrix_flops": full, "emulated_flops": emulated}, first) is None) == proven


def test_what_torch_no_longer_moves_may_be_saved():
    first, half = amounts(whole, FULL), amounts(lambda: copy(new(FULL), new(FULL), FULL // 2))
    assert skipped_data(half, first, spared=2**30) == "read only 50% of their tensors"
    many, few = (amounts(lambda b=b: sums[(FULL // b,)](new(FULL), new(FULL // b), b)) for b in (8, 1024))
    assert skipped_data(few, many, spared=2**19) is None


@pytest.mark.parametrize(("left_out", "unread"), [(-1, 0), (12_345, 4)])
def test_one_element_in_the_middle_of_a_long_loop(left_out, unread):
    found = amounts(lambda: walks[(1500,)](new(2**15), new(1500), 2**15, left_out))
    assert (found["read"], found["unread"], found["written"]) == (2**17 - unread, unread, 6000)


@pytest.mark.parametrize("count", [1, 4])
def test_scalar_loads_read_all_their_bytes(count):
    assert amounts(lambda: taps[(100,)](new(100 * count), new(100), count))["unread"] == 0


def test_a_gather_is_taken_to_read_its_whole_table():
    found = amounts(lambda: gathers[(FULL // 1024,)](new(1000), new(FULL, torch.int32), new(FULL)))
    assert (found["read"], found["written"]) == (4 * FULL + 4000, 4 * FULL)


def test_joined_runs_are_the_union():
    random = np.random.default_rng(0)
    for count in range(30):
        starts = random.integers(0, 200, count)
        runs = np.stack([starts, starts + random.integers(1, 12, count)], axis=1)
        found = joined([runs])
        assert [at for start, end in found for at in range(start, end)] == sorted(
            {at for start, end in runs for at in range(start, end)}
        )
        assert (found[1:, 0] > found[:-1, 1]).all()
