"""Faults of a few programs among many, and offsets that wrap without leaving their tensor."""

import pytest
import torch
import triton
import triton.language as tl


def unknown(*shape):
    return torch.empty(shape, dtype=torch.float16, device="meta")


@triton.jit
def one_stray(x, stray, n):
    program = tl.program_id(0)
    tl.store(x + tl.where(program == stray, n, program) * 1024 + tl.arange(0, 1024), 1.0)


@pytest.mark.parametrize("count", [1000, 2**20], ids=["all checked", "too many to check"])
def test_one_program_that_strays_is_found(dry, count):
    stray = count * 2 // 5
    wrong, right = (dry(one_stray[(count,)], unknown(count, 1024), stray, n) for n in (count, stray))
    assert f"program {stray} writes" in wrong.errors["out-of-bounds"].message and not right.errors
    assert right.programs_checked == 1000 if count == 1000 else 200 < right.programs_checked < count


@triton.jit
def grouped(y, rows, columns, CLAMPS: tl.constexpr):
    first = tl.program_id(0) // (4 * columns) * 4
    size = min(rows - first, 4) if CLAMPS else 4
    row, column = first + tl.program_id(0) % size, tl.program_id(0) % (4 * columns) // size
    tl.store(y + (row * 16 + tl.arange(0, 16))[:, None] * columns * 16 + column * 16 + tl.arange(0, 16), 1.0)


@pytest.mark.parametrize(("clamps", "errors"), [(False, ["out-of-bounds"]), (True, [])])
def test_a_last_group_of_tiles_that_is_not_clamped_is_found(dry, clamps, errors):
    found = dry(grouped[(51 * 7,)], unknown(51 * 16, 7 * 16), 51, 7, clamps)
    assert list(found.errors) == errors and found.programs_checked == 51 * 7


@triton.jit
def one_long(x, n):
    for start in range(0, tl.where(tl.program_id(0) == 400, n, 256), 256):
        tl.atomic_add(x + start + tl.arange(0, 256), 1.0, sem="relaxed")


def test_one_long_program_outside_the_usual_sample_is_counted(dry):
    found = dry(one_long[(1000,)], torch.empty(2**20, device="meta"), 2**20)
    assert found.counters["write_bytes"] == pytest.approx(4 * (2**20 + 999 * 256), rel=0.01)


@triton.jit
def by_row(x, y, n, INDEX: tl.constexpr):
    row = tl.program_id(0).to(INDEX)
    tl.store(y + row, tl.sum(tl.load(x + row * n + tl.arange(0, 256))))


@triton.jit
def by_lane(x, y, n, INDEX: tl.constexpr):
    rows = (tl.program_id(0) // 256 * 256 + tl.arange(0, 256)).to(INDEX)
    tl.store(y + tl.program_id(0), tl.sum(tl.load(x + (rows * n + 3))))


@triton.jit
def by_iteration(x, y, n, INDEX: tl.constexpr):
    if tl.program_id(0) == 0:
        offsets, total = tl.arange(0, 256).to(INDEX), tl.zeros((256,), tl.float32)
        for _ in range(tl.num_programs(0)):
            total += tl.load(x + offsets)
            offsets += n
        tl.store(y + tl.arange(0, 256), total)


@pytest.mark.parametrize("kernel", [by_row, by_lane, by_iteration])
@pytest.mark.parametrize(("index", "errors"), [(tl.uint32, ["offset-overflow"]), (tl.int64, [])], ids=["u32", "i64"])
def test_an_unsigned_offset_that_wraps_back_into_its_tensor_is_found(dry, kernel, index, errors):
    found = dry(kernel[(5120,)], unknown(5120, 2**20 + 16), unknown(5120), 2**20 + 16, index)
    assert list(found.errors) == errors and found.unchecked == ()


@triton.jit
def meant_to_wrap(x, y, n, HOW: tl.constexpr):
    i = (tl.program_id(0) * 256 + tl.arange(0, 256)).to(tl.uint32)
    if HOW == "hash":
        offsets = i * 2654435761
    elif HOW == "philox":
        offsets = tl.randint(7, i).to(tl.uint32)
    elif HOW == "ring":
        offsets = (i * 4099) & (2**30 - 1)
    elif HOW == "modulo":
        offsets = (i * 4099) % n.to(tl.uint32)
    elif HOW == "wide modulo":
        offsets = (i.to(tl.int64) * 4099) % (2**32 + 12345)
    else:
        offsets = 5120 * 256 * 4099 - 1 - i.to(tl.int64) * 4099
    tl.store(y + i, tl.load(x + offsets))


@pytest.mark.parametrize("how", ["hash", "philox", "ring", "modulo", "wide modulo", "backwards"])
def test_arithmetic_that_is_meant_to_wrap_is_no_overflow(dry, how):
    assert not dry(meant_to_wrap[(5120,)], unknown(5120 * 256 * 4099), unknown(5120, 256), 10**9 + 7, how).errors


@triton.jit
def to_slots(cache, slots):
    tl.store(cache + tl.load(slots + tl.program_id(0)) * 64 + tl.arange(0, 64), tl.program_id(0))


@pytest.mark.parametrize(("slot", "errors"), [(3001, []), (1234, ["race"])])
def test_two_programs_outside_the_sample_that_share_a_slot_race(dry, slot, errors):
    slots = torch.arange(4096)
    slots[3001] = slot
    cache = torch.empty(4096, 64, dtype=torch.int32, device="meta")
    assert list(dry(to_slots[(4096,)], cache, slots).errors) == errors
