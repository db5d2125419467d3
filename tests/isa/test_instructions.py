import pytest

from rooflab.hardware import find_architecture
from rooflab.isa.instructions import Instruction, is_full_rate, split_operands
from rooflab.isa.places import Place


def decode(text):
    return Instruction(text.split()[0], text, Place("", 0)).decoded


@pytest.mark.parametrize(
    ("text", "bits"),
    [
        ("global_load_ubyte v1, v[2:3], off", 8),
        ("global_load_d16_u8 v1, v[2:3], off", 8),
        ("global_load_short_d16_hi v1, v[2:3], off", 16),
        ("buffer_load_d16_hi_b16 v1, v2, s[0:3], null offen", 16),
        ("buffer_load_dword v1, v2, s[0:3], 0 offen", 32),
        ("flat_load_dwordx2 v[0:1], v[2:3]", 64),
        ("global_load_b96 v[0:2], v[2:3], off", 96),
        ("global_load_lds_dwordx4 v[2:3], off", 128),
        ("global_load_tr_b128 v[0:3], v[2:3], off", 128),
        ("buffer_load_dword v1, off, s[16:19], 0 offset:4", 32),
        ("scratch_load_b128 v[0:3], off, off", None),
        ("s_load_dwordx4 s[0:3], s[4:5], 0x0", None),
        ("ld.global.b16 { %rs1 }, [ %rd1 + 0 ];", 16),
        ("ld.global.v4.b32 { %r1, %r2, %r3, %r4 }, [ %rd1 + 0 ];", 128),
        ("ld.global.L1::evict_last.L2::cache_hint.v2.b64 { %rd2, %rd3 }, [ %rd1 + 0 ], %rd4;", 128),
        ("ld.shared.v4.b32 { %r1, %r2, %r3, %r4 }, [%r5];", None),
        ("cp.async.ca.shared.global [ %r22 + 0 ], [ %rd5 + 0 ], 0x8, %r23;", 64),
        ("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%r1], [%rd1, {%r2}];", 128),
        ("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%rd1, {%r2, %r3}], [%r1];", None),
    ],
)
def test_load_width(text, bits):
    decoded = decode(text)
    assert (decoded.bits if decoded.is_global_load else None) == bits


@pytest.mark.parametrize(
    ("arch", "fast", "slow"),
    [
        ("gfx90a", "v_mfma_f32_32x32x8bf16_1k", "v_mfma_f32_32x32x4bf16"),
        ("gfx90a", "v_mfma_f32_16x16x16f16", "v_mfma_f32_32x32x2f32"),
        ("gfx942", "v_mfma_f32_32x32x8_f16", "v_mfma_f32_32x32x4_xf32"),
        ("gfx942", "v_mfma_i32_16x16x32_i8", "v_mfma_f32_4x4x4_16b_f16"),
        ("gfx950", "v_mfma_f32_16x16x32_bf16", "v_mfma_f32_32x32x8_bf16"),
        ("gfx950", "v_mfma_scale_f32_32x32x64_f8f6f4", "v_mfma_f32_32x32x16_fp8_fp8"),
        (
            "sm_90",
            "wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16",
            "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32",
        ),
        (
            "sm_80",
            "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32",
            "mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32",
        ),
    ],
)
def test_full_rate(arch, fast, slow):
    arch = find_architecture(arch)
    assert is_full_rate(fast, arch) and not is_full_rate(slow, arch)


@pytest.mark.parametrize(
    ("text", "waits"),
    [
        ("s_waitcnt vmcnt(2) lgkmcnt(0)", {"load": 2, "lds": 0, "scalar": 0}),
        ("s_waitcnt 0", {"load": 0, "lds": 0, "scalar": 0}),
        ("s_waitcnt_vscnt null, 0x1", {"store": 1}),
        ("s_wait_loadcnt_dscnt 0x203", {"load": 2, "lds": 3}),
        ("s_wait_kmcnt 0x0", {"scalar": 0}),
        ("s_wait_alu 0xfffe", {}),
        ("s_waitcnt_depctr depctr_hold_cnt(0)", {}),
    ],
)
def test_waits(text, waits):
    assert dict(decode(text).waits) == waits


@pytest.mark.parametrize(
    ("text", "effect"),
    [
        ("buffer_invl2", "fence"),
        ("buffer_wbl2 sc1", "fence"),
        ("buffer_inv sc1", "fence"),
        ("buffer_inv sc0", "cache"),
        ("buffer_gl0_inv", "cache"),
        ("global_inv scope:SCOPE_DEV", "fence"),
        ("global_inv scope:SCOPE_SE", "cache"),
    ],
)
def test_only_what_reaches_the_whole_device_is_a_fence(text, effect):
    assert decode(text).effect == effect


@pytest.mark.parametrize(
    ("text", "operands", "modifiers"),
    [
        (
            "buffer_load_dword v1, v2, s[0:3], 0 offen offset:4",
            ("v1", "v2", "s[0:3]", "0"),
            {"offen": "", "offset": "4"},
        ),
        ("v_mov_b32_dpp v0, -|v1| quad_perm:[1,0,3,2]", ("v0", "-|v1|"), {"quad_perm": "[1,0,3,2]"}),
        ("s_getreg_b32 s0, hwreg(HW_REG_MODE, 0, 4)", ("s0", "hwreg(HW_REG_MODE, 0, 4)"), {}),
        ("s_endpgm", (), {}),
    ],
)
def test_operands_and_modifiers(text, operands, modifiers):
    assert split_operands(text) == (operands, modifiers)
