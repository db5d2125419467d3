"""Dry runs that are given lengths, block tables and expert numbers."""

import pytest
import torch
import triton
import triton.language as tl

from rooflab.hardware import example_gpu


def unknown(*shape, dtype=torch.float16):
    return torch.empty(shape, dtype=dtype, device="meta")


def integers(values):
    return torch.as_tensor(values, dtype=torch.int32)


def shuffled(*shape):
    count = torch.Size(shape).numel()
    return torch.randperm(count, generator=torch.Generator().manual_seed(0), dtype=torch.int32).view(shape)


@triton.jit
def row_sums(x, y, lengths, stride, LOADED: tl.constexpr, BLOCK: tl.constexpr = 1024):
    row, total = tl.program_id(0).to(tl.int64), tl.zeros((BLOCK,), tl.float32)
    for start in range(0, tl.load(lengths + row) if LOADED else stride, BLOCK):
        total += tl.load(x + row * stride + start + tl.arange(0, BLOCK))
    tl.store(y + row, tl.sum(total))


def test_a_loaded_length_gives_the_time_of_a_passed_one(dry):
    arguments = unknown(512, 2**20), unknown(512), integers([2**20] * 512), 2**20
    passed, loaded = (dry(row_sums[(512,)], *arguments, each) for each in (False, True))
    assert loaded.predicted_us == pytest.approx(passed.predicted_us, rel=0.01)
    assert loaded.floor_us == pytest.approx(passed.floor_us, rel=0.001) and loaded.unchecked == ()


RAGGED = {
    "random": torch.randint(1, 257, (700,), generator=torch.Generator().manual_seed(0)) * 1024,
    "one long": torch.where(torch.arange(700) == 333, 2**18, 1024),
    "most empty": torch.where(torch.arange(700) % 50 == 7, 2**18, 0),
    "one long in a huge grid": torch.where(torch.arange(200_000) == 123_457, 2**18, 0),
}


@pytest.mark.parametrize("name", RAGGED)
def test_ragged_rows_give_the_total_work_and_the_longest_path(dry, name):
    lengths, rows = RAGGED[name], len(RAGGED[name])
    found = dry(row_sums[(rows,)], unknown(rows, 2**18), unknown(rows), integers(lengths), 2**18, True)
    alone = dry(row_sums[(1,)], unknown(1, 2**18), unknown(1), integers([2**18]), 2**18, True)
    [loads] = [line for line in found.counters_by_line if "total +=" in found.source_lines[line["file"], line["line"]]]
    assert loads["read_bytes"] == pytest.approx(2 * lengths.sum().item(), rel=0.01)
    assert found.predicted_us > 0.95 * alone.predicted_us and not found.errors


@triton.jit
def paged_decode(q, keys, values, out, tables, lengths, pages, PAGE: tl.constexpr, BLOCK: tl.constexpr):
    """One program for each sequence and each of two heads. With BLOCK equal to PAGE, the table is read by a scalar."""
    sequence, head, d, n = tl.program_id(0), tl.program_id(1), tl.arange(0, 64), tl.arange(0, BLOCK)
    rows = ((sequence * 2 + head) * 16 + tl.arange(0, 16))[:, None] * 64 + d
    query, length, total = tl.load(q + rows), tl.load(lengths + sequence), tl.zeros((16, 64), tl.float32)
    for start in range(0, length, BLOCK):
        inside = start + n < length
        if BLOCK <= PAGE:
            page = tl.load(tables + sequence * pages + start // PAGE)
        else:
            page = tl.load(tables + sequence * pages + (start + n) // PAGE, inside, 0)
        slots = ((page.to(tl.int64) * PAGE + (start + n) % PAGE) * 2 + head) * 64
        scores = tl.dot(query, tl.load(keys + slots[None, :] + d[:, None], inside[None, :], 0.0))
        total = tl.dot(scores.to(tl.float16), tl.load(values + slots[:, None] + d, inside[:, None], 0.0), total)
    tl.store(out + rows, total)


def decode(dry, table, lengths, page, block, stages):
    (batch, pages), cache = table.shape, (table.numel(), page, 2, 64)
    tensors = unknown(batch, 2, 16, 64), unknown(*cache), unknown(*cache), unknown(batch, 2, 16, 64)
    return dry(paged_decode[(batch, 2)], *tensors, table, integers(lengths), pages, page, block, num_stages=stages)


LAYOUTS = [(16, 16, 1), (16, 64, 3), pytest.param(16, 16, 3, marks=pytest.mark.wide), (256, 32, 2)]


@pytest.mark.parametrize(("page", "block", "stages"), LAYOUTS)
def test_a_long_paged_decode_is_counted_whole_and_never_beats_its_bytes(dry, arch, page, block, stages):
    lengths, table = [32768 - 1999 * n for n in range(16)], shuffled(16, 32768 // page)
    table[:, 0] = table[0, 0]  # They share a prompt, and then part.
    for row, length in zip(table, lengths, strict=True):
        row[triton.cdiv(length, page) :] = 2**30
    found, moved = decode(dry, table, lengths, page, block, stages), sum(lengths) * 2 * 2 * 64 * 2
    assert not found.errors and found.unchecked == () and found.programs_checked == 32
    assert found.counters["flops"] >= sum(lengths) * 2 * 4 * 16 * 64
    assert found.floor_us == pytest.approx(moved / example_gpu(arch).bandwidth_gb_s / 1e3, rel=0.05)
    assert found.predicted_us > found.floor_us


@pytest.mark.parametrize(("page", "block", "stages"), LAYOUTS)
@pytest.mark.parametrize("is_past_the_end", [True, False])
def test_one_bad_entry_in_the_middle_of_a_block_table_is_found(dry, page, block, stages, is_past_the_end):
    table = shuffled(16, 32768 // page)
    table[5, table.shape[1] * 3 // 7] = table.numel() if is_past_the_end else -1
    found = decode(dry, table, [32768] * 16, page, block, stages)
    assert list(found.errors) == ["out-of-bounds"] and "program (5, " in found.errors["out-of-bounds"].message


@triton.jit
def gather_blocks(cache, table, out, stride, WIDE: tl.constexpr):
    block = tl.load(table + tl.program_id(0))
    offsets = (block.to(tl.int64) if WIDE else block) * stride + tl.arange(0, 256)
    tl.store(out + tl.program_id(0) * 256 + tl.arange(0, 256), tl.load(cache + offsets))


@pytest.mark.parametrize(("is_wide", "errors"), [(False, ["offset-overflow"]), (True, [])])
def test_one_block_number_that_wraps_is_found(dry, is_wide, errors):
    table = shuffled(500)
    table[222] = 150_000
    found = dry(gather_blocks[(500,)], unknown(160_000, 2**14), table, unknown(500, 256), 2**14, is_wide)
    assert list(found.errors) == errors and found.unchecked == ()


@triton.jit
def experts(x, y, chosen):
    if tl.load(chosen + tl.program_id(0)) >= 0:
        offsets = tl.program_id(0) * 4096 + tl.arange(0, 4096)
        tl.store(y + offsets, tl.load(x + offsets))


@triton.jit
def masked_rows(x, y, lengths):
    offsets, inside = (
        tl.program_id(0) * 4096 + tl.arange(0, 4096),
        tl.arange(0, 4096) < tl.load(lengths + tl.program_id(0)),
    )
    tl.store(y + offsets, tl.load(x + offsets, inside), inside)


def test_programs_that_leave_early_or_mask_most_lanes_count_for_what_they_do(dry):
    is_used = torch.rand(2000, generator=torch.Generator().manual_seed(0)) < 0.1
    tensors = unknown(2000, 4096), unknown(2000, 4096)
    for kernel, given in [(experts, is_used.int() - 1), (masked_rows, is_used.int() * 4096)]:
        found = dry(kernel[(2000,)], *tensors, given)
        assert found.counters["write_bytes"] == pytest.approx(is_used.sum().item() * 8192, rel=0.01)
        assert found.predicted_us and found.unchecked == ()


@triton.jit
def sparse_blocks(x, y, is_kept, n):
    total = tl.zeros((512,), tl.float32)
    for block in range(n):
        if tl.load(is_kept + tl.program_id(0) * n + block):
            total += tl.load(x + block * 512 + tl.arange(0, 512))
    tl.store(y + tl.program_id(0) * 512 + tl.arange(0, 512), total)


def test_a_loop_that_skips_blocks_by_a_known_mask_is_not_counted_by_its_first_iterations(dry):
    is_kept = (torch.arange(600) > 500).expand(4, 600).contiguous()
    found = dry(sparse_blocks[(4,)], unknown(600, 512), unknown(4, 512), is_kept, 600)
    [loads] = [line for line in found.counters_by_line if "total +=" in found.source_lines[line["file"], line["line"]]]
    assert loads["read_bytes"] == is_kept.sum().item() * 1024


@triton.jit
def packed_rows(x, y, sizes, n):
    start, total = 0, tl.zeros((64,), tl.float32)
    for row in range(n):
        total += tl.load(x + start + tl.arange(0, 64))
        start += tl.load(sizes + row)
    tl.store(y + tl.arange(0, 64), total)


def test_a_sum_of_loaded_sizes_is_not_taken_to_grow_as_it_began(dry):
    sizes = torch.where(torch.arange(900) < 700, 64, 0).int()
    assert not dry(packed_rows[(1,)], unknown(701 * 64), unknown(64), sizes, 900).errors
    assert list(dry(packed_rows[(1,)], unknown(700 * 64), unknown(64), sizes, 900).errors) == ["out-of-bounds"]


@triton.jit
def half_known(x, y, known, others):
    lanes = tl.arange(0, 256)
    tl.store(y + lanes, tl.load(x + tl.where(lanes < 128, tl.load(known + lanes), tl.load(others + lanes))))


@pytest.mark.parametrize(("largest", "errors"), [(999, []), (1000, ["out-of-bounds"])])
def test_the_known_lanes_of_an_access_are_checked(dry, largest, errors):
    known = torch.where(torch.arange(256) == 70, largest, 0).int()
    known[200] = 5000
    found = dry(half_known[(1,)], unknown(1000), unknown(256), known, unknown(256, dtype=torch.int32))
    assert list(found.errors) == errors and found.kinds == {"unknown"}


@triton.jit
def counting(counts, y):
    tl.atomic_add(counts, 1)
    tl.store(counts + 1, 7)
    tl.store(y + tl.load(counts + 2, volatile=True), 0.0)


def test_a_known_tensor_is_never_written_and_is_unknown_once_the_kernel_writes_it(dry):
    found = dry(counting[(1,)], integers([0, 0, 5000]), unknown(10))
    assert not found.errors and found.kinds == {"unknown"}


def test_a_decode_whose_table_is_unknown_still_has_the_floor_of_its_keys_and_values(dry, arch):
    found = decode(dry, unknown(16, 512, dtype=torch.int32), [8192] * 16, 16, 16, 1)
    moved = 16 * 8192 * 2 * 2 * 64 * 2
    assert found.floor_us >= moved / example_gpu(arch).bandwidth_gb_s / 1e3 and found.kinds == {"unknown"}


@triton.jit
def integer_product(a, b, c, K):
    m, k, total = tl.program_id(0) * 64 + tl.arange(0, 64), tl.arange(0, 64), tl.zeros((64, 64), tl.int32)
    for start in range(0, K, 64):
        left, right = tl.load(a + m[:, None] * K + start + k), tl.load(b + k[None, :] * K + (start + k)[:, None])
        total = tl.dot(left, right, total, out_dtype=tl.int32)
    tl.store(c + m[:, None] * 64 + k, total)


def test_known_values_that_are_only_data_change_nothing(dry):
    a, b = (torch.randint(9, (n, 2**14), generator=torch.Generator().manual_seed(n)).char() for n in (128, 64))
    out = unknown(128, 64, dtype=torch.int32)
    known, hidden = (dry(integer_product[(2,)], *each, out, 2**14) for each in [(a, b), (a.to("meta"), b.to("meta"))])
    assert known.counters == hidden.counters and known.unchecked == () and not known.errors
    assert known.predicted_us == pytest.approx(hidden.predicted_us, rel=0.01)
