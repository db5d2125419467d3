"""Faulty kernels with their fixed twins, and right kernels with a barrier or a wait taken out."""

import re

import pytest
import torch
import triton
import triton.language as tl

from rooflab.backends import compile_launches, emulated
from rooflab.frontends.triton import compiled


def zeros(*shape, dtype=torch.float32):
    return torch.zeros(shape, dtype=dtype)


def take_out(monkeypatch, pattern):
    """Removes what matches from the assembly that Triton makes."""
    read = compiled._read
    monkeypatch.setattr(compiled, "_read", lambda text, *rest: read(re.sub(pattern, "", text), *rest))


@triton.jit
def unmasked_tail(x_ptr, y_ptr, FIXED: tl.constexpr):
    offsets = tl.program_id(0) * 128 + tl.arange(0, 128)
    tl.store(y_ptr + offsets, tl.load(x_ptr + offsets, offsets < 1000), offsets < 1000 if FIXED else None)  # here


@triton.jit
def left_neighbour(x_ptr, y_ptr, FIXED: tl.constexpr):
    offsets = tl.program_id(0) * 64 + tl.arange(0, 64)
    x = tl.load(x_ptr + offsets - 1, offsets > 0 if FIXED else None)  # here
    tl.store(y_ptr + offsets, x)


@triton.jit
def one_trip_too_many(x_ptr, y_ptr, FIXED: tl.constexpr):
    total = tl.zeros((8,), tl.float32)
    for start in range(0, 1000 if FIXED else 1001, 8):
        total += tl.load(x_ptr + start + tl.arange(0, 8))  # here
    tl.store(y_ptr + tl.program_id(0) * 8 + tl.arange(0, 8), total)


@triton.jit
def scalar_past_end(x_ptr, y_ptr, FIXED: tl.constexpr):
    tl.store(y_ptr + tl.program_id(0), tl.load(x_ptr + tl.program_id(0) + (992 if FIXED else 993)))  # here


@triton.jit
def atomic_past_end(x_ptr, y_ptr, FIXED: tl.constexpr):
    offsets = tl.arange(0, 1024)
    tl.atomic_add(y_ptr + offsets, 1.0, offsets < 1000 if FIXED else offsets <= 1000, sem="relaxed")  # here


@triton.jit
def reversed_in_place(x_ptr, y_ptr, FIXED: tl.constexpr):
    offsets = tl.program_id(0) * 256 + tl.arange(0, 256)
    x = tl.load(x_ptr + (offsets ^ 255), tl.program_id(0) < 3)
    if FIXED:
        tl.debug_barrier()
    tl.store(x_ptr + offsets, x + 1, tl.program_id(0) < 3)  # here


@triton.jit
def scalar_through_memory(x_ptr, y_ptr, FIXED: tl.constexpr):
    if tl.program_id(0) == 0:
        tl.store(x_ptr, 2.0)  # here
        if FIXED:
            tl.debug_barrier()
        x = tl.load(x_ptr, volatile=True)  # here
        tl.store(y_ptr + tl.arange(0, 256), x + tl.arange(0, 256))


@triton.jit
def plain_accumulation(x_ptr, y_ptr, FIXED: tl.constexpr):
    offsets = tl.arange(0, 256)
    if FIXED:
        tl.atomic_add(y_ptr + offsets, 1.0, sem="relaxed")
    else:
        tl.store(y_ptr + offsets, tl.load(y_ptr + offsets) + 1)  # here


@triton.jit
def zeroed_by_the_first(x_ptr, y_ptr, FIXED: tl.constexpr):
    if tl.program_id(0) == 0 and not FIXED:
        tl.store(y_ptr, 0.0)  # here
    tl.atomic_add(y_ptr, 1.0, sem="relaxed")  # here


@triton.jit
def overlapping_tiles(x_ptr, y_ptr, FIXED: tl.constexpr):
    offsets = tl.program_id(0) * (64 if FIXED else 63) + tl.arange(0, 64)
    tl.store(y_ptr + offsets, tl.program_id(0) + 0.5)  # here


@triton.jit
def reads_the_next_tile(x_ptr, y_ptr, FIXED: tl.constexpr):
    offsets = tl.program_id(0) * 64 + tl.arange(0, 64)
    x = tl.load(x_ptr + offsets + 64)
    tl.store((y_ptr if FIXED else x_ptr) + offsets, x)  # here


FAULTY = [
    (unmasked_tail, "out-of-bounds", "program 7 writes element 1,000 of `y_ptr`, which has 1,000"),
    (left_neighbour, "out-of-bounds", "program 0 reads element -1 of `x_ptr`, before its start"),
    (one_trip_too_many, "out-of-bounds", "reads element 1,000 of `x_ptr`"),
    (scalar_past_end, "out-of-bounds", "program 7 reads element 1,000 of `x_ptr`"),
    (atomic_past_end, "out-of-bounds", "updates element 1,000 of `y_ptr`"),
    (reversed_in_place, "race", r"wave \d of program 0 writes element \d+ of `x_ptr`, which wave \d reads at line"),
    (scalar_through_memory, "race", "(reads|writes) element 0 of `x_ptr`, which wave . (reads|writes) .* no barrier"),
    (plain_accumulation, "race", r"`y_ptr`, which program \d reads .* no atomic or lock"),
    (zeroed_by_the_first, "race", "(updates|writes) element 0 of `y_ptr`, which program . (updates|writes)"),
    (overlapping_tiles, "race", r"writes element \d+ of `y_ptr`, which program \d writes"),
    (reads_the_next_tile, "race", r"program \d writes element \d+ of `x_ptr`, which program \d reads"),
]


@pytest.mark.parametrize("arch", ["gfx942", pytest.param("gfx1201", marks=pytest.mark.wide)])
@pytest.mark.parametrize(("kernel", "rule", "message"), FAULTY, ids=[each[0].__name__ for each in FAULTY])
def test_a_fault_is_found_on_its_line_and_its_fix_is_clean(findings, kernel, rule, message, arch):
    found = findings(lambda *x: kernel[(8,)](*x, False), zeros(1000), zeros(1000), arch=arch)
    assert list(found) == [rule]
    assert re.search(message, found[rule].message)
    assert found[rule].source.endswith("# here")
    assert findings(lambda *x: kernel[(8,)](*x, True), zeros(1000), zeros(1000), arch=arch) == {}


@triton.jit
def load_inside_an_atomic(x_ptr, y_ptr):
    at = tl.arange(0, 128)
    tl.atomic_add(y_ptr + at, tl.load(x_ptr + at), sem="relaxed")


@pytest.mark.parametrize(("length", "rules"), [(128, []), (127, ["out-of-bounds"])])
def test_a_load_on_the_line_of_a_packed_atomic_may_not_pass_the_end(findings, length, rules):
    inputs = zeros(length, dtype=torch.float16), zeros(128, dtype=torch.float16)
    assert list(findings(lambda *x: load_inside_an_atomic[(2,)](*x, num_warps=1), *inputs, arch="gfx942")) == rules


@triton.jit
def add_to_the_last(x_ptr, y_ptr, n):
    for i in range(n):
        tl.atomic_add(y_ptr + n - 1, tl.load(x_ptr + i), sem="relaxed")


def test_a_compare_and_swap_loop_may_read_the_whole_dword_of_the_last_element(findings):
    inputs = zeros(37, dtype=torch.float16), zeros(37, dtype=torch.float16)
    assert findings(lambda *x: add_to_the_last[(2,)](*x, 37, num_warps=1), *inputs, arch="gfx1100") == {}


@triton.jit
def same_value_from_all(x_ptr, y_ptr):
    tl.store(y_ptr + tl.arange(0, 64), tl.load(x_ptr + tl.arange(0, 64)))


@triton.jit
def small_tile_twice(x_ptr, y_ptr):
    pointers = x_ptr + tl.program_id(0) * 64 + tl.arange(0, 64)
    tl.store(pointers, tl.load(pointers) + 1)
    tl.store(pointers, tl.load(pointers, volatile=True) * 2)


@pytest.mark.parametrize("kernel", [same_value_from_all, small_tile_twice])
def test_repeated_stores_and_repeated_tiles_are_no_race(findings, kernel):
    assert findings(kernel[(8,)], torch.arange(1000.0), zeros(1000)) == {}


@triton.jit
def locked_sum(total_ptr, lock_ptr, RELEASE: tl.constexpr, INSIDE: tl.constexpr):
    pointers = total_ptr + tl.arange(0, 256)
    if not INSIDE:
        total = tl.load(pointers)
    while tl.atomic_cas(lock_ptr, 0, 1) == 1:
        pass
    if INSIDE:
        total = tl.load(pointers)
    tl.store(pointers, total + 1)
    tl.debug_barrier()
    if RELEASE:
        tl.atomic_xchg(lock_ptr, 0)


@triton.jit
def chain(values_ptr, flags_ptr, STEP: tl.constexpr):
    """Each program waits for its neighbour, then reads what the first of the chain wrote."""
    me, last = tl.program_id(0), tl.num_programs(0) - 1
    first = 0 if STEP < 0 else last
    if me == first:
        tl.store(values_ptr + me, 7.0)
    else:
        while tl.atomic_add(flags_ptr + me + STEP, 0) == 0:
            pass
        tl.store(values_ptr + me, tl.load(values_ptr + first, volatile=True))
    tl.debug_barrier()
    tl.atomic_xchg(flags_ptr + me, 1)


def errors(launch, arch="gfx942"):
    launches = []
    with emulated(arch, launches.append):
        try:
            launch()
        except RuntimeError as error:
            assert "deadlock" in str(error)
    return {each.rule: each for one in launches for each in one.findings if each.severity == "error"}


def lacking(found):
    """The halves of a hand-over that the findings miss. Any other finding is given whole."""
    return [re.sub(r".*with no fence between them: the (\w+) .*", r"\1", each.message) for each in found.values()]


def omitted_after_an_atomic(arch):
    """On RDNA, Triton 3.8 passes an atomic's result to the other waves through a barrier with no invalidation."""
    return ["reader"] if arch == "gfx1201" and triton.__version__.startswith("3.8") else []


@pytest.mark.parametrize("arch", ["gfx942", "gfx1201"])
def test_a_lock_orders_what_it_encloses(arch):
    total, lock = zeros(256), zeros(1, dtype=torch.int32)
    assert lacking(errors(lambda: locked_sum[(70,)](total, lock, True, True), arch)) == omitted_after_an_atomic(arch)
    assert total.unique().tolist() == [70]
    assert list(errors(lambda: locked_sum[(3,)](total, lock, True, False), arch)) == ["race"]
    stuck = errors(lambda: locked_sum[(3,)](total, lock, False, True), arch)
    assert list(stuck) == ["deadlock"] and "atomic_cas" in stuck["deadlock"].source


@pytest.mark.parametrize("step", [-1, 1])
def test_programs_may_wait_for_each_other_across_batches(step):
    values, flags = zeros(70), zeros(70, dtype=torch.int32)
    # Before llvm-project#178316, the wait after a write-back was dropped where nothing else was in flight.
    omitted = ["writer"] if triton.__version__.startswith(("3.6", "3.7")) else []
    assert lacking(errors(lambda: chain[(70,)](values, flags, step, num_warps=16))) == omitted
    assert values.unique().tolist() == [7]


def test_waiting_for_a_program_that_cannot_start_is_a_deadlock():
    values, flags = zeros(200), zeros(200, dtype=torch.int32)
    found = errors(lambda: chain[(200,)](values, flags, 1, num_warps=32), "gfx1201")
    assert "never start" in found["deadlock"].message


@triton.jit
def last_one_sums(parts_ptr, count_ptr, total_ptr, SEM: tl.constexpr):
    offsets = tl.arange(0, 256)
    tl.store(parts_ptr + tl.program_id(0) * 256 + offsets, offsets + 1.0)
    tl.debug_barrier()
    if tl.atomic_add(count_ptr, 1, sem=SEM) == 1:
        tl.store(total_ptr + offsets, tl.load(parts_ptr + offsets) + tl.load(parts_ptr + 256 + offsets))


@pytest.mark.parametrize("arch", ["gfx942", "gfx1201"])
def test_a_ticket_needs_its_fences_and_a_barrier(arch, monkeypatch):
    def run(sem):
        tensors = zeros(512), zeros(1, dtype=torch.int32), zeros(256)
        return errors(lambda: last_one_sums[(2,)](*tensors, sem), arch)

    assert lacking(run("acq_rel")) == omitted_after_an_atomic(arch)
    assert "no fence" in run("relaxed")["race"].message
    take_out(monkeypatch, r"(?s)\ts_barrier[^\n]*(?=.*_atomic_add)")
    assert "`parts_ptr`" in run("acq_rel")["race"].message


@triton.jit
def stored_flag(part_ptr, flag_ptr, total_ptr, CACHE: tl.constexpr):
    offsets = tl.arange(0, 256)
    if tl.program_id(0) == 1:
        tl.store(part_ptr + offsets, offsets + 1.0, cache_modifier=CACHE)
        tl.debug_barrier()
        tl.store(flag_ptr, 1, cache_modifier=CACHE)
    else:
        while tl.load(flag_ptr, cache_modifier=".cv", volatile=True) == 0:
            pass
        tl.store(total_ptr + offsets, tl.load(part_ptr + offsets, cache_modifier=".cv"))


@pytest.mark.parametrize("arch", ["gfx942", "gfx1201"])
@pytest.mark.parametrize(("cache", "rules"), [(".wt", []), ("", ["race"])])
def test_a_flag_that_is_written_through_orders_programs(arch, cache, rules):
    if arch == "gfx1201" and triton.__version__.startswith(("3.6", "3.7")):
        pytest.skip("Triton 3.6 and 3.7 drop cache modifiers from buffer stores on RDNA4")
    tensors = zeros(256), zeros(1, dtype=torch.int32), zeros(256)
    assert list(errors(lambda: stored_flag[(2,)](*tensors, cache), arch)) == rules


@triton.jit
def doubled(x_ptr, n):
    offsets = tl.arange(0, 256)
    tl.store(x_ptr + offsets, tl.load(x_ptr + offsets, offsets < n) * 2, offsets < n)


@pytest.mark.parametrize(("n", "element"), [(200, None), (201, 200)])
def test_leaving_a_view_is_a_warning(n, element):
    launches = compile_launches(doubled[(1,)], torch.empty(1000, device="meta")[400:600], n, gpu="gfx942")
    with emulated("gfx942", launches.append):
        doubled[(1,)](torch.zeros(1000, device="cuda")[400:600], n)
    expected = [("warning", f"program 0 reads element {element} of `x_ptr`, a view that spans 200")] if element else []
    for launch in launches:
        assert [(each.severity, each.message) for each in launch.findings if each.rule == "outside-view"] == expected


@triton.jit
def unless_ignored(x_ptr, y_ptr, stride, FIXED: tl.constexpr):
    row = tl.program_id(0).to(tl.int64) if FIXED else tl.program_id(0)
    if tl.load(y_ptr + row) != -100:
        tl.store(x_ptr + row * stride + tl.arange(0, 256), 0.0)


@triton.jit
def persistent_tiles(x_ptr, y_ptr, stride, FIXED: tl.constexpr):
    for tile in range(tl.program_id(0), 3 * 2**16 * 37, tl.num_programs(0)):
        row, column = tile // (stride // 442), tile % (stride // 442)
        tl.store(x_ptr + ((row.to(tl.int64) if FIXED else row) * stride + column * 256 + tl.arange(0, 256)), 0.0)


@pytest.mark.parametrize("arch", ["gfx942", "gfx1201"])
@pytest.mark.parametrize(("kernel", "grid"), [(unless_ignored, 3 * 2**16), (persistent_tiles, 64)])
def test_an_offset_that_wraps_is_found_past_a_guess_and_late_in_a_persistent_loop(kernel, grid, arch):
    x, y = torch.empty(3 * 2**16, 2**14, dtype=torch.float16, device="meta"), torch.empty(grid, device="meta")
    for fixed, expected in [(False, ["offset-overflow"]), (True, [])]:
        (launch,) = compile_launches(kernel[(grid,)], x, y, 2**14, fixed, gpu=arch)
        assert [each.rule for each in launch.findings if each.severity == "error"] == expected
    assert launch.counters["write_bytes"] == 3 * 2**16 * 512 * (37 if kernel is persistent_tiles else 1)


@triton.jit
def row_starts(x_ptr, y_ptr, stride, FIXED: tl.constexpr):
    row = tl.program_id(0).to(tl.int64) if FIXED else tl.program_id(0)
    tl.store(y_ptr + row, tl.sum(tl.load(x_ptr + row * stride + tl.arange(0, 256))))


@triton.jit
def long_walk(x_ptr, y_ptr, stride, FIXED: tl.constexpr):
    if tl.program_id(0) == 0:
        total = tl.zeros((256,), tl.float32)
        for row in range(tl.num_programs(0)):
            total += tl.load(x_ptr + (tl.cast(row, tl.int64) if FIXED else row) * stride + tl.arange(0, 256))
        tl.store(y_ptr + tl.arange(0, 256), total)


@triton.jit
def flat_store(x_ptr, y_ptr, stride, FIXED: tl.constexpr):
    block = tl.program_id(0).to(tl.int64) if FIXED else tl.program_id(0)
    tl.store(x_ptr + (block * 2**14 + tl.arange(0, 1024)), 0.0)


@pytest.mark.parametrize(("kernel", "rows"), [(row_starts, 3 * 2**16), (long_walk, 5 * 2**16), (flat_store, 3 * 2**16)])
def test_an_offset_that_wraps_is_found_with_no_memory(kernel, rows):
    x, y = torch.empty(rows, 2**14, dtype=torch.float16, device="meta"), torch.empty(rows, device="meta")
    for fixed, expected in [(False, ["offset-overflow"]), (True, [])]:
        (launch,) = compile_launches(kernel[(rows,)], x, y, 2**14, fixed, gpu="mi300x")
        assert [each.rule for each in launch.findings if each.severity == "error"] == expected
        assert launch.unchecked == ()
        assert any("neither counted nor timed" in note for note in launch.predicted_notes) != fixed


@triton.jit
def transpose(x_ptr, y_ptr):
    n = tl.arange(0, 64)
    tl.store(y_ptr + n[:, None] + n * 64, tl.load(x_ptr + n[:, None] * 64 + n))


@triton.jit
def centre(x_ptr, y_ptr):
    x = tl.load(x_ptr + tl.arange(0, 4096))
    tl.store(y_ptr + tl.arange(0, 4096), x - tl.sum(x))


@triton.jit
def gram(x_ptr, y_ptr, K):
    n, k, total = tl.arange(0, 64), tl.arange(0, 64), tl.zeros((64, 64), tl.float32)
    for start in range(0, K, 64):
        a = tl.load(x_ptr + n[:, None] * K + start + k)
        total = tl.dot(a, tl.load(x_ptr + (start + k)[:, None] + n * K), total)
    tl.store(y_ptr + n[:, None] * 64 + n, total)


LAUNCHES = {
    "transpose": lambda x, y: transpose[(1,)](x, y),
    "centre": lambda x, y: centre[(1,)](x, y),
    "gram": lambda x, y: gram[(1,)](x, y, 256),
}


@pytest.mark.parametrize("arch", ["gfx942", "gfx950", "gfx1201"])
@pytest.mark.parametrize("name", LAUNCHES)
def test_taking_out_barriers_or_waits_is_noticed(findings, monkeypatch, name, arch):
    def without(pattern):
        with monkeypatch.context() as patch:
            take_out(patch, pattern)
            found = findings(LAUNCHES[name], zeros(64 * 256, dtype=torch.float16), zeros(4096), arch=arch)
        return {rule for rule, each in found.items() if each.severity == "error"}

    assert without("nothing") == set()
    assert "race" in without(r"\ts_barrier.*")
    assert "missing-wait" in without(r"\ts_waitcnt vmcnt\(\d+\)\n|\ts_wait_loadcnt .*")
    if name != "gram":  # whose writes other waits cover too
        assert "missing-wait" in without(r"\t(s_waitcnt lgkmcnt\(0\)|s_wait_dscnt 0x0)\n(?=(\t[.;].*\n)*\ts_barrier)")
