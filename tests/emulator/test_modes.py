"""What AMD's assembly relies on and compilers seldom do: modes, scalar stores, and the side effects of loads."""

import numpy as np
import pytest
import torch
import triton
import triton.language as tl

GIVEN = {0: np.zeros((64, 16), np.uint32), 32: np.arange(64 * 8, dtype=np.uint32).reshape(8, 64).T}


@pytest.mark.parametrize(
    ("arch", "text"),
    [
        ("gfx942", "s_set_gpr_idx_on s4, gpr_idx(SRC0,DST)\nv_add_u32 v0, v32, v32\ns_set_gpr_idx_off"),
        ("gfx1100", "s_mov_b32 m0, s4\nv_movrels_b32 v20, v32\nv_add_nc_u32 v20, v20, v32\nv_movreld_b32 v0, v20"),
    ],
)
def test_m0_indexes_the_operands_that_are_named(one_wave, arch, text):
    result = one_wave(arch, f"s_mov_b32 s4, 3\n{text}\nv_mov_b32 v1, v32", GIVEN)
    expected = GIVEN[0].copy()
    expected[:, 3], expected[:, 1] = GIVEN[32][:, 3] + GIVEN[32][:, 0], GIVEN[32][:, 0]
    assert (result == expected).all()


def test_vskip_leaves_out_vector_instructions_while_its_bit_is_set(one_wave):
    steps = [f"s_setvskip s4, {bit}\nv_mov_b32 v{bit}, 7\ns_setvskip 0, 0" for bit in range(3)]
    assert one_wave("gfx942", "\n".join(["s_mov_b32 s4, 5", *steps, "s_nop 0"]), GIVEN)[0, :3].tolist() == [0, 7, 0]


@pytest.mark.parametrize(
    ("arch", "write", "read", "kept"),
    [("gfx90a", "ds_write_b16", "ds_read_u16_d16_hi", 0), ("gfx1100", "ds_store_b16", "ds_load_u16_d16_hi", 5)],
)
def test_a_load_of_half_a_register_clears_the_other_half_only_on_cdna(one_wave, arch, write, read, kept):
    lines = ["v_mov_b32 v1, 5", f"{write} v0, v1", f"{read} v1, v0", "s_waitcnt lgkmcnt(0)"]
    assert one_wave(arch, "\n".join(lines), GIVEN)[0, 1] == 5 << 16 | kept


def test_a_read_at_a_constant_far_beyond_lds_clears_a_register(one_wave):
    lines = ["v_mov_b32 v1, 0xf00000", "ds_read_b32 v1, v1", "s_waitcnt lgkmcnt(0)", "v_add_u32 v0, v1, v32"]
    assert one_wave("gfx90a", "\n".join(lines), GIVEN)[:, 0].tolist() == list(range(64))


@triton.jit
def through_scalars(counter, out, TEXT: tl.constexpr):
    lane = tl.arange(0, 64)
    address = counter.to(tl.int64) + tl.zeros((64,), tl.int64)
    operands = [address.to(tl.int32), (address >> 32).to(tl.int32)]
    used: tl.constexpr = "=v,v,v,~{s40},~{s41},~{s42},~{memory}"
    tl.store(out + lane, tl.inline_asm_elementwise(TEXT, used, operands, tl.int32, False, 1))


@pytest.mark.targets("gfx942")
def test_a_scalar_store_and_an_atomic_act_once_for_a_wave(card):
    lines = [
        "s_nop 7", "v_readfirstlane_b32 s40, $1", "v_readfirstlane_b32 s41, $2", "s_mov_b32 s42, 9", "s_nop 7",
        "s_store_dword s42, s[40:41], 0x4 glc", "s_dcache_wb", "s_waitcnt lgkmcnt(0)",
        "s_atomic_dec s42, s[40:41], 0x4 glc", "s_waitcnt lgkmcnt(0)", "v_mov_b32 $0, s42",
    ]  # fmt: skip
    tensors = torch.zeros(2, dtype=torch.int32), torch.zeros(64, dtype=torch.int32)
    counter, out = card.run(lambda *x: through_scalars[(1,)](*x, "\n".join(lines), num_warps=1), *tensors)
    assert counter.tolist() == [0, 8] and set(out.tolist()) == {9}
