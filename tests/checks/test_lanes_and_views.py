"""Races within one instruction, views, accepted findings, and the order in which programs run."""

import pytest
import torch
import triton
import triton.language as tl

import rooflab
from rooflab.backends import emulated


@triton.jit
def scatter(slots, values, out, ADDS: tl.constexpr):
    at = tl.arange(0, 32)
    where = out + tl.load(slots + at)
    tl.store(where, tl.load(values + at) + (tl.load(where) if ADDS else 0))


@pytest.mark.parametrize(
    ("repeats", "differ", "adds", "said"),
    [
        (1, True, True, None),
        (2, False, False, None),
        (2, True, False, "different values"),
        (2, False, True, "are lost"),
    ],
)
def test_lanes_that_share_an_address(emulated_errors, repeats, differ, adds, said):
    tensors = torch.arange(32) // repeats, torch.arange(32.0) * differ + 1, torch.zeros(32)
    found = emulated_errors(lambda *each: scatter[(1,)](*each, adds, num_warps=1), *tensors)
    assert said in found["race"].message if said else found == {}


@triton.jit
def shared_table(table, out, SCALE: tl.constexpr, EVERY: tl.constexpr):
    if EVERY or tl.program_id(0) < 7:
        tl.store(table + tl.arange(0, 8), tl.arange(0, 8) + SCALE * tl.program_id(0))
    tl.debug_barrier()
    tl.store(out + tl.program_id(0), tl.load(table + tl.program_id(0)))


@pytest.mark.parametrize(("scale", "every", "rules"), [(0, True, []), (1, True, ["race"]), (0, False, ["race"])])
def test_a_program_may_read_back_what_all_store_alike(findings, scale, every, rules):
    tensors = (torch.zeros(8, dtype=torch.int32) for _ in range(2))
    assert list(findings(lambda *each: shared_table[(8,)](*each, scale, every), *tensors)) == rules


@triton.jit
def scale_heads(q, k, stride, width, EITHER: tl.constexpr):
    at = tl.arange(0, 128)
    row = tl.program_id(0) * stride + at
    if EITHER:
        tl.store((q if tl.program_id(1) == 0 else k) + row, 1.0, at < width)
    else:
        tl.store(q + row + tl.program_id(1) * 64, tl.load(k + tl.program_id(0) * stride + 95), at < width)


@pytest.mark.parametrize("arch", ["gfx942", "gfx1201"])
@pytest.mark.parametrize(
    ("grid", "width", "either", "rules"),
    [
        ((4, 1), 96, False, []),
        ((4, 2), 96, True, []),
        ((4, 1), 97, False, ["out-of-bounds"]),
        ((4, 2), 33, False, ["out-of-bounds"]),
        ((4, 2), 97, True, ["out-of-bounds"]),
    ],
)
def test_a_write_must_stay_in_the_view_that_it_is_addressed_through(findings, arch, grid, width, either, rules):
    def launch(fused):
        q, k, _ = fused.chunk(3, 1)
        scale_heads[grid](q, k, 288, width, either)

    assert [rule for rule in findings(launch, torch.zeros(4, 288), arch=arch) if rule != "race"] == rules


@triton.jit
def to_slots(values, cache, slots):
    slot = tl.load(slots + tl.program_id(0))
    tl.store(cache + slot, tl.load(values + tl.program_id(0)))  # rooflab: ignore[race]
    tl.store(cache + 4 + slot, tl.program_id(0) + 0.0, tl.load(values) > 0)  # rooflab: ignore[out-of-bounds]


@pytest.mark.parametrize("first", [0.0, 1.0])
def test_a_comment_accepts_one_rule_on_one_line(first):
    def launch():
        values, slots = torch.tensor([first, 2, 3], device="cuda"), torch.tensor([1, 0, 0], device="cuda")
        to_slots[(3,)](values, torch.zeros(8, device="cuda"), slots)

    report = rooflab.emulate(launch, gpu="mi300x")
    assert report.passed != bool(first) and "1 finding ignored by a comment" in repr(report)
    assert [each["rule"] for each in report.launches[0]["ignored"]] == ["race"]


@triton.jit
def tickets(counter, by_program, by_lane):
    tl.store(by_program + tl.program_id(0), tl.atomic_add(counter, 1, sem="relaxed"))
    at = tl.arange(0, 64)
    if tl.program_id(0) == 0:
        tl.store(by_lane + at, tl.atomic_add(counter + 1 + at % 2, at * 0 + 1, sem="relaxed"))


def test_programs_and_lanes_run_in_a_seeded_order_that_changes_with_each_launch():
    def orders():
        found = []
        with emulated("gfx942", lambda launch: None):
            for _ in range(2):
                counter, by_program, by_lane = (torch.zeros(64, dtype=torch.int32, device="cuda") for _ in range(3))
                tickets[(64,)](counter, by_program, by_lane, num_warps=1)
                found += [by_program.tolist(), by_lane.tolist()[::2]]
        return found

    found = orders()
    assert all(sorted(each) == list(range(len(each))) != each for each in found)
    assert found[:2] != found[2:] and found == orders()


@triton.jit
def through_a_table(table, out):
    tl.store(out, tl.load(tl.load(table).to(tl.pointer_type(tl.float32))))


def test_a_pointer_to_a_freed_tensor_is_out_of_bounds(emulated_errors):
    def launch():
        table = torch.tensor([torch.ones(8, device="cuda").data_ptr()], device="cuda")
        through_a_table[(1,)](table, torch.zeros(8, device="cuda"))

    assert "has been freed" in emulated_errors(launch)["out-of-bounds"].message
