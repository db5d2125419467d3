"""Launches that would not end, or not soon, and long ones that must be left to run."""

import linecache

import pytest
import torch
import triton
import triton.language as tl

from rooflab.backends import compile_launches
from rooflab.dry import budget, limit
from rooflab.examine import Mode
from rooflab.frontends.torch.addresses import TensorMemory
from rooflab.frontends.triton.examining import Examiner


@pytest.fixture(autouse=True)
def _short_limits(monkeypatch):
    monkeypatch.setattr(limit, "COUNT_AFTER", 2000)
    monkeypatch.setattr(limit, "MOST_IDLE_WORK", 20_000)
    monkeypatch.setattr(budget, "MOST_WORK", 50_000 * budget.LANES_A_STEP)


@pytest.fixture(params=["gfx942", "gfx1201"])
def run(request, monkeypatch):
    """The launch as the emulator leaves it, dry or emulated. Emulation works on the given tensors."""
    gpu, original = request.param, Examiner.run

    def run(kernel, grid, *arguments, dry=False, limited=True):
        def emulate(examiner, call, binary, tensors, mode):
            call.values.update(zip(call.values, arguments, strict=False))
            return original(examiner, call, binary, TensorMemory(dry=False), Mode(limited=limited))

        monkeypatch.setattr(Examiner, "run", original if dry else emulate)
        passed = [each.to("meta") if isinstance(each, torch.Tensor) else each for each in arguments]
        (launch,) = compile_launches(kernel[grid], *passed, gpu=gpu)
        assert [each for each in launch.findings if each.severity == "error"] == []
        return launch

    return run


def stopped_at(launch):
    """The text of the line at which it was stopped, and the reason."""
    [entry] = [each for each in launch.unchecked if each.kind == "limit"]
    assert launch.counters is None and launch.programs_checked == 0
    return linecache.getline(*entry.place).strip(), entry.message


@triton.jit
def never_advanced(x, y, n):
    offsets, total, start = tl.arange(0, 64), tl.zeros((64,), tl.float32), 0
    while start < n:  # here
        total += tl.load(x + start + offsets, offsets < n)
        tl.store(y + offsets, total)


@triton.jit
def doing_nothing(x, y, n):
    while tl.program_id(0) < n:  # here
        tl.debug_barrier()
    tl.store(y, 0.0)


@triton.jit
def stepping_over_the_end(x, y, n):
    position = 0
    while position != n:  # here
        for _ in range(n):
            tl.atomic_add(y + tl.arange(0, 64), 1.0, sem="relaxed")
        position = (position * 3 + 2) % 1024


@pytest.mark.parametrize("dry", [False, True], ids=["emulated", "dry"])
@pytest.mark.parametrize("kernel", [never_advanced, doing_nothing, stepping_over_the_end])
def test_an_endless_loop_is_stopped_at_its_line_and_is_no_deadlock(run, kernel, dry):
    line, reason = stopped_at(run(kernel, (1,), torch.ones(64), torch.zeros(64), 5, dry=dry))
    assert line.endswith("# here") and ("never ends" in reason) == (kernel is not stepping_over_the_end)


@triton.jit
def decaying(y, n):
    value = tl.load(y + tl.arange(0, 64))
    for _ in range(n):  # here
        value = value * 0.5 + 1
    tl.store(y + 64 + tl.program_id(0) * 64 + tl.arange(0, 64), value)


@pytest.mark.parametrize(("programs", "iterations"), [(1, 2**30), (2**17, 2**20)], ids=["one wave", "the launch"])
def test_a_count_refuses_an_enormous_loop(run, programs, iterations):
    line, reason = stopped_at(run(decaying, (programs,), torch.zeros(64 + programs * 64), iterations))
    assert line.endswith("# here") and "too many to emulate" in reason


def test_a_long_loop_that_a_count_shows_to_end_is_not_stopped(run):
    y = torch.zeros(3 * 64)
    launch = run(decaying, (2,), y, 15_000)
    assert launch.unchecked == () and launch.programs_checked == 2 and y[64:].unique().tolist() == [2]


@triton.jit
def until_negative(x, y):
    position = 0
    while tl.load(x + position) >= 0:
        tl.store(x + position, 2.0)
        position += 1
    tl.store(y, position)


def test_a_loop_that_no_count_foresees_goes_on_while_it_reaches_new_addresses(run):
    x, y = torch.where(torch.arange(1000) < 999, 1.0, -1.0), torch.zeros(1)
    assert run(until_negative, (1,), x, y).unchecked == () and y.item() == 999


@triton.jit
def one_after_the_other(x, y):
    """The first program has finished its pass over `x` when the second begins one."""
    position, turn = 0, tl.program_id(0)
    while tl.atomic_add(y, 0.0) < turn:
        pass
    while tl.load(x + 2 * position + turn) >= 0:
        tl.store(x + 2 * position + turn, 2.0)
        position += 1
    tl.atomic_add(y, 1.0)
    tl.store(y + 1 + turn, position)
    while tl.atomic_add(y, 0.0) < 2:
        pass


def test_addresses_are_new_for_a_wave_that_is_behind_the_others(run):
    x, y = torch.where(torch.arange(1000) < 998, 1.0, -1.0), torch.zeros(3)
    assert run(one_after_the_other, (2,), x, y).unchecked == () and y.tolist() == [2, 499, 499]


@triton.jit
def counting_down(x):
    left = tl.load(x)
    tl.store(x + 1, left)
    while left > 0:
        left -= 1.0
    tl.store(x + 2, 7.0 + left)


def test_without_the_limit_any_loop_runs_to_its_end(run):
    x = torch.tensor([5000.0, 0, 0])
    assert "stopped" in stopped_at(run(counting_down, (1,), x))[1] and x[2] == 0
    assert run(counting_down, (1,), x, limited=False).unchecked == () and x[2] == 7


@triton.jit
def shrinking(x):
    """Its count is enormous, unless the values end it. The compiler keeps that decision in a lane mask."""
    values, iterations = tl.load(x + tl.arange(0, 512)), 0
    while iterations < 2**30 and tl.max(values) > 1:
        values = values * 0.9
        tl.store(x + tl.arange(0, 512), values)
        iterations += 1


def test_a_loop_that_its_values_end_is_not_refused_for_its_bound(run):
    x = torch.full((512,), 1000.0)
    assert run(shrinking, (1,), x).unchecked == () and 0.9 < x.max() <= 1
