"""Branches, masks and loop counts that depend on values which a dry run lacks."""

import pytest
import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice


def unknown(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def unknown_integers(*shape):
    return unknown(*shape, dtype=torch.int32)


@triton.jit
def after_a_branch(x, y, given):
    if tl.load(given) > 0:
        tl.store(y, 1.0)
    tl.store(x + tl.arange(0, 1024), 0.0)


@triton.jit
def after_both_sides(x, y, given):
    if tl.load(given) > 0:
        tl.store(y + tl.arange(0, 256), tl.load(y + 256 + tl.arange(0, 256)))
    else:
        tl.atomic_add(y + 600, 1.0)
    tl.store(x + tl.arange(0, 1024), 0.0)


@triton.jit
def after_a_mask(x, y, given):
    tl.atomic_add(y + tl.arange(0, 256), 1.0, tl.load(given + tl.arange(0, 256)) > 0, sem="relaxed")
    tl.store(x + tl.arange(0, 1024), 0.0)


@triton.jit
def after_a_loop(x, y, given):
    for _ in range(tl.load(given)):
        tl.atomic_add(y, 1.0, sem="relaxed")
    tl.store(x + tl.arange(0, 1024), 0.0)


@triton.jit
def after_a_lock(x, y, given):
    while tl.atomic_cas(given, 0, 1) == 1:
        pass
    tl.store(x + tl.arange(0, 1024), 0.0)


@triton.jit
def after_a_math_function(x, y, given):
    tl.store(x + tl.arange(0, 1024), libdevice.tanh(libdevice.sin(tl.load(y + tl.arange(0, 1024) % 512))))


@pytest.mark.parametrize(
    "kernel", [after_a_branch, after_both_sides, after_a_mask, after_a_loop, after_a_lock, after_a_math_function]
)
def test_a_fault_after_the_paths_have_rejoined_is_an_error(dry, kernel):
    wrong, right = (dry(kernel[(1,)], unknown(n), unknown(1000), unknown_integers(256)) for n in (1000, 1024))
    assert list(wrong.errors) == ["out-of-bounds"] and "element 1,000 of `x`" in wrong.errors["out-of-bounds"].message
    assert not right.errors and not right.possible


@triton.jit
def either_side(x, y, flag):
    if tl.load(flag) > 0:
        offsets = tl.arange(0, 1024)
        tl.store(x + offsets, tl.exp(tl.load(x + offsets)) / tl.sum(tl.load(x + offsets)))
    else:
        tl.store(y + 1023, 0.0)


@pytest.mark.parametrize(("sizes", "name"), [((1000, 1024), "`x`"), ((1024, 1000), "`y`")])
def test_a_fault_on_either_side_of_a_guess_is_possible(dry, sizes, name):
    found = dry(either_side[(1,)], *map(unknown, sizes), unknown_integers(1))
    assert not found.errors and found.possible == {"out-of-bounds"}
    assert all(name in each.message for each in found.unchecked if each.kind == "possible")


@triton.jit
def index_from_a_branch(x, y, flag, far):
    at = 0
    if tl.load(flag) > 0:
        tl.store(y + tl.arange(0, 256), 0.0)
        at = far
    tl.store(x + at, 1.0)


def test_a_value_that_is_set_under_a_guess_is_unknown_afterwards(dry):
    found = dry(index_from_a_branch[(1,)], unknown(10), unknown(256), unknown_integers(1), 5000)
    assert not found.errors and found.kinds == {"unknown"}
    assert any("addresses" in each.message for each in found.unchecked)


@triton.jit
def up_to_a_length(x, y, given):
    offsets = tl.program_id(0) * 256 + tl.arange(0, 256)
    tl.atomic_add(x + offsets, 1.0, offsets < tl.load(given), sem="relaxed")


@triton.jit
def leaving_past_a_length(x, y, given):
    if tl.program_id(0) * 256 >= tl.load(given):
        return
    tl.store(x + tl.program_id(0) * 256 + tl.arange(0, 256), 0.0)


@triton.jit
def looping_to_a_length(x, y, given):
    for n in range(tl.load(given)):
        tl.store(x + (tl.program_id(0) // 2 + n) * 256 + tl.arange(0, 256), 0.0)


@triton.jit
def where_valid(x, y, given):
    offsets = tl.program_id(0) * 256 + tl.arange(0, 256)
    tl.atomic_add(x + offsets, 1.0, tl.load(given + offsets, offsets < 1000, 0) != 0, sem="relaxed")


@triton.jit
def one_owner(x, y, given):
    if tl.load(given) == tl.program_id(0):
        tl.store(y, tl.load(x + tl.program_id(0)))


@triton.jit
def scatter(x, y, given):
    offsets = tl.program_id(0) * 64 + tl.arange(0, 64)
    tl.store(y + tl.load(given + offsets), tl.load(x + tl.load(given + offsets + 256)))


@triton.jit
def under_a_lock(x, y, given):
    while tl.atomic_cas(given, 0, 1) == 1:
        pass
    total = tl.load(x + tl.program_id(0) * 128 + tl.arange(0, 128))
    if tl.load(given + 1) == 0:
        tl.atomic_xchg(given + 1, 1)
    else:
        total += tl.load(y + tl.arange(0, 128))
    tl.store(y + tl.arange(0, 128), total)
    tl.debug_barrier()
    tl.atomic_xchg(given, 0)


@triton.jit
def last_one_sums(x, y, given):
    tl.store(x + tl.program_id(0) * 128 + tl.arange(0, 128), tl.load(y + 128 + tl.arange(0, 128)))
    tl.debug_barrier()
    if tl.atomic_add(given, 1) == 3:
        tl.store(y + tl.arange(0, 128), tl.sum(tl.load(x + tl.arange(0, 512)).reshape(4, 128), 0))


@triton.jit
def handed_on(x, y, given):
    """As in stream-K, a program adds its neighbour's part once that one's flag is up."""
    me, offsets = tl.program_id(0), tl.arange(0, 128)
    if me % 2:
        tl.store(x + me * 128 + offsets, tl.load(y + 512 + offsets), cache_modifier=".wt")
        tl.debug_barrier()
        tl.store(given + me, 1, cache_modifier=".wt")
    else:
        while tl.load(given + me + 1, cache_modifier=".cv", volatile=True) == 0:
            pass
        tl.store(y + me * 128 + offsets, tl.load(x + (me + 1) * 128 + offsets, cache_modifier=".cv"))


@triton.jit
def exchanging_until_settled(x, y, given):
    if tl.load(given) > 0:
        held = tl.load(given + tl.arange(0, 512))
        while tl.max(held) > 0:
            taken = tl.atomic_add(given + 999 - tl.arange(0, 512) % 4, held, held > 0, sem="relaxed")
            held = tl.where((held > 0) & (taken > held), taken, 0)


RIGHT = [
    up_to_a_length, leaving_past_a_length, looping_to_a_length, where_valid, one_owner, scatter, under_a_lock,
    last_one_sums, handed_on, exchanging_until_settled,
]  # fmt: skip


@pytest.mark.parametrize("kernel", RIGHT)
def test_right_code_that_its_values_keep_safe_has_no_possible_error(dry, kernel):
    found = dry(kernel[(4,)], unknown(1000), unknown(1000), unknown_integers(1000))
    assert not found.errors and found.kinds == {"unknown"}


@triton.jit
def all_to_one(x, y):
    tl.store(y, tl.load(x + tl.program_id(0)))


def test_unknown_values_that_programs_store_to_one_address_are_a_possible_race(dry):
    found = dry(all_to_one[(4,)], unknown(4), unknown(1))
    assert not found.errors and found.possible == {"race"}


@triton.jit
def by_count(x, y, given):
    total = tl.zeros((4096,), tl.float32)
    for _ in range(tl.load(given + tl.program_id(0))):  # here
        total += tl.load(x + tl.program_id(0) * 4096 + tl.arange(0, 4096), volatile=True)
    tl.store(y + tl.program_id(0) * 4096 + tl.arange(0, 4096), total)


@triton.jit
def by_early_exit(x, y, given):
    if tl.load(given + tl.program_id(0)) < 0:  # here
        return
    offsets = tl.program_id(0) * 4096 + tl.arange(0, 4096)
    tl.store(y + offsets, tl.load(x + offsets))


@triton.jit
def by_mask(x, y, given):
    offsets, n = tl.program_id(0) * 4096 + tl.arange(0, 4096), tl.load(given + tl.program_id(0))
    tl.store(y + offsets, tl.load(x + offsets, tl.arange(0, 4096) < n), tl.arange(0, 4096) < n)  # here


@pytest.mark.parametrize("rows", [4096, 2**18], ids=["buffers", "pointers"])
@pytest.mark.parametrize("kernel", [by_count, by_early_exit, by_mask])
def test_work_that_is_a_guess_gets_no_time_and_the_note_names_its_line(dry, kernel, rows):
    found = dry(kernel[(4096,)], unknown(rows, 4096), unknown(rows, 4096), unknown_integers(4096))
    assert found.predicted_us is found.floor_us is found.predicted_high_us is None and found.costliest_lines == ()
    assert all(each.cost_us is None for each in found.findings)
    [line] = [place.line for place, text in found.source_lines.items() if text.endswith("# here")]
    [note] = found.predicted_notes
    assert f":{line}: " in note and "integer" in note


@triton.jit
def rescaling(x, y, given):
    row, peak, total = x + tl.program_id(0) * 2**16, 0.0, tl.zeros((1024,), tl.float32)
    for start in range(0, 2**16, 1024):
        values = tl.load(row + start + tl.arange(0, 1024))
        if tl.max(values) > peak + 8:
            total *= tl.exp(peak - tl.max(values))
            peak = tl.max(values)
        total += tl.exp(values - peak)
    tl.store(y + tl.program_id(0), tl.sum(total))


@triton.jit
def guarding_nan(x, y, given):
    row, total = x + tl.program_id(0) * 2**16, tl.zeros((1024,), tl.float32)
    for start in range(0, 2**16, 1024):
        values = tl.load(row + start + tl.arange(0, 1024))
        if tl.sum(values) != tl.sum(values):
            tl.store(given, 1)
        total += values
    tl.store(y + tl.program_id(0), tl.sum(total))


@pytest.mark.parametrize("kernel", [rescaling, guarding_nan])
def test_a_small_branch_on_data_keeps_the_time(dry, kernel):
    found = dry(kernel[(2048,)], unknown(2048, 2**16), unknown(2048), unknown_integers(1))
    assert found.counters["read_bytes"] == 2048 * 2**18 and found.predicted_us > found.floor_us
    assert not found.errors and not found.possible
