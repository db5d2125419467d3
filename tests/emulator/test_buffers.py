"""A buffer descriptor with a real size. An AMD card that is present runs these too."""

import pytest
import torch
import triton
import triton.language as tl

from rooflab.hardware import AMD_TARGETS

RECORDS = 24


@triton.jit
def through_buffer(data_ptr, offsets_ptr, out_ptr, TEXT: tl.constexpr, LANES: tl.constexpr):
    lane = tl.arange(0, LANES)
    address = data_ptr.to(tl.int64) + tl.zeros((LANES,), tl.int64)
    operands = [address.to(tl.int32), (address >> 32).to(tl.int32), tl.load(offsets_ptr + lane)]
    used: tl.constexpr = (
        "=v,=v,=v,=v,v,v,v,~{s40},~{s41},~{s42},~{s43},~{s44},~{v40},~{v41},~{v42},~{v43},~{scc},~{memory}"
    )
    words = tl.inline_asm_elementwise(TEXT, used, operands, (tl.int32,) * 4, is_pure=False, pack=1)
    for n in tl.static_range(4):
        tl.store(out_ptr + 4 * lane + n, words[n])


def access(card, verb, offsets, scalar_offset, stride=0):
    """Memory that held 1, 2, 3 and so on, and each lane's four registers, which held -1 to -4."""
    generation, lanes = card.architecture.generation, card.architecture.wave_size
    mode = "idxen" if stride else "offen"
    lines = [
        "s_nop 7", "v_readfirstlane_b32 s40, $4", "v_readfirstlane_b32 s41, $5", f"s_mov_b32 s42, {RECORDS}",
        f"s_mov_b32 s43, {0x27000 if generation == 9 else 0x31027000}", f"s_mov_b32 s44, {scalar_offset}",
        *(f"v_mov_b32 v{40 + n}, {-1 - n}" for n in range(4)), f"s_or_b32 s41, s41, {stride << 16}", "s_nop 7",
        f"buffer_{verb}_{'dwordx4' if generation == 9 else 'b128'} v[40:43], $6, s[40:43], s44 {mode}",
        "s_wait_loadcnt 0" if generation == 12 else "s_waitcnt vmcnt(0)",
        *(f"v_mov_b32 ${n}, v{40 + n}" for n in range(4)),
    ]  # fmt: skip
    offsets = torch.tensor([*offsets, *[2**10] * (lanes - len(offsets))], dtype=torch.int32)
    tensors = torch.arange(1, 17, dtype=torch.int32), offsets, torch.zeros(lanes, 4, dtype=torch.int32)
    data, _, out = card.run(lambda *x: through_buffer[(1,)](*x, "\n".join(lines), lanes, num_warps=1), *tensors)
    return data.tolist(), out.tolist()


@pytest.mark.targets(*AMD_TARGETS)
@pytest.mark.parametrize("scalar_offset", [0, 8, 32])
def test_a_load_reads_each_dword_that_is_in_range(card, scalar_offset):
    offsets = range(0, 32, 4)
    starts = [offset + scalar_offset for offset in offsets]
    expected = [[(at // 4 + 1) * (at < RECORDS) for at in range(start, start + 16, 4)] for start in starts]
    assert access(card, "load", offsets, scalar_offset)[1][: len(offsets)] == expected
    dwords = card.architecture.wave_size + int(torch.tensor(expected).count_nonzero())
    assert card.launches[0].counters["read_bytes"] == 4 * dwords


@pytest.mark.targets(*AMD_TARGETS)
def test_a_store_writes_each_dword_that_is_in_range(card):
    assert access(card, "store", [0, 16], 4)[0] == [1, -1, -2, -3, -4, -1, *range(7, 17)]


@pytest.mark.targets("gfx942")
def test_with_an_index_the_range_counts_records(card):
    rows = access(card, "load", [0, 5, RECORDS - 1, RECORDS], 0, stride=2)[1]
    assert rows[0] == [1, 2, 3, 4] and any(rows[2]) and not any(rows[3])
    assert access(card, "load", [3, 1], 4, stride=12)[1][:2] == [[11, 12, 13, 14], [5, 6, 7, 8]]
