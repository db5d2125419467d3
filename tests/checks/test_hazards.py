import pytest
import torch
import triton
import triton.language as tl

DPP, MFMA = "v_add_f32_dpp $0, $0, $0 row_shr:1 bound_ctrl:1", "v_mfma_f32_16x16x4_f32 a[0:3], $1, $1, 0"


@triton.jit
def assembly(x, TEXT: tl.constexpr):
    at = tl.arange(0, 64)
    constraints: tl.constexpr = "=&v,v,~{vcc},~{s40},~{a0},~{a1},~{a2},~{a3}"
    tl.store(x + at, tl.inline_asm_elementwise(TEXT, constraints, [tl.load(x + at)], tl.float32, True, 1))


@pytest.mark.parametrize(
    ("arch", "first", "second", "states"),
    [
        ("gfx942", "v_mov_b32 $0, $1", DPP, 2),
        ("gfx942", "v_exp_f32 $0, $1", "v_add_f32 $0, $0, $1", 1),
        ("gfx90a", "v_exp_f32 $0, $1", "v_add_f32 $0, $0, $1", 0),
        ("gfx942", "v_cmp_gt_f32 vcc, $1, $1", "v_mov_b32 $0, vcc_lo", 2),
        ("gfx942", "v_readfirstlane_b32 s40, $1", "v_mov_b32 $0, s40", 0),
        ("gfx90a", "v_readfirstlane_b32 s40, $1", "v_readlane_b32 s40, $1, s40\ns_nop 3\nv_mov_b32 $0, s40", 4),
        ("gfx950", "v_cmp_gt_f32 vcc, $1, $1", "v_cndmask_b32 $0, $1, $1, vcc", 0),
        ("gfx942", "v_cmp_gt_f32 vcc, $1, $1", "v_div_fmas_f32 $0, $1, $1, $1", 4),
        ("gfx942", MFMA, "v_accvgpr_read_b32 $0, a0", 10),
    ],
)
def test_one_wait_state_too_few_is_found(findings, arch, first, second, states):
    def rules(between):
        text = "\n".join(["s_nop 7", first, *["s_nop 0"] * between, second, "s_nop 7"])
        return findings(lambda x: assembly[(1,)](x, text, num_warps=1), torch.ones(64), arch=arch)

    assert rules(states) == {}
    if states:
        assert f"needs {states} wait states" in rules(states - 1)["missing-wait"].message
