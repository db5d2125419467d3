"""Single instructions, through inline assembly, against plain Python. An AMD card that is present runs them too."""

import math
import struct
from fractions import Fraction

import numpy as np
import pytest
import torch
import triton
import triton.language as tl

from rooflab.backends import NotEmulated
from rooflab.hardware import AMD_TARGETS

CDNA, RDNA = AMD_TARGETS[:3], AMD_TARGETS[3:]
COUNT = 2048
EDGES = [0, 1, 31, 32, 0x7F, 0x80, 0x7FFF, 0x8000, 0xFFFF, 0x800000, 0x7FFFFFFF, 0x80000000, 0xFFFFFFFF]
FLOAT_EDGES = [0.0, -0.0, 0.5, 1.5, -2.5, 1e-40, 6e-8, 65504.0, 65520.0, 3e9, -3e9, 3e38, math.inf, -math.inf]


@triton.jit
def each_lane(a_ptr, b_ptr, c_ptr, out_ptr, INSTRUCTIONS: tl.constexpr, N: tl.constexpr, LANES: tl.constexpr):
    offsets = tl.program_id(0) * LANES + tl.arange(0, LANES)
    operands = [tl.load(a_ptr + offsets), tl.load(b_ptr + offsets), tl.load(c_ptr + offsets)]
    for n in tl.static_range(len(INSTRUCTIONS)):
        result = tl.inline_asm_elementwise(
            INSTRUCTIONS[n], "=&v,v,v,v,~{vcc},~{scc}", operands, tl.int32, is_pure=True, pack=1
        )
        tl.store(out_ptr + n * N + offsets, result)


def execute(card, instructions, operands):
    lanes = card.architecture.wave_size
    # The result starts as the third operand. The idle cycles cover hazards, which the compiler cannot see.
    texts = tuple(tl.constexpr(f"v_mov_b32 $0, $3\ns_nop 7\n{text}\ns_nop 7") for text in instructions)
    tensors = [torch.from_numpy(np.array(each, np.uint32).view(np.int32)) for each in operands]

    def launch(*pointers):
        each_lane[(COUNT // lanes,)](*pointers, texts, COUNT, lanes, num_warps=1)

    out = card.run(launch, *tensors, torch.zeros(len(texts), COUNT, dtype=torch.int32))[3]
    return out.numpy().view(np.uint32).tolist()


def check(card, cases, operands):
    """A reference gives None where the result is NaN, whose payload is not emulated."""
    for (text, reference), found in zip(cases.items(), execute(card, cases, operands), strict=True):
        for *inputs, value in zip(*operands, found, strict=True):
            if (expected := reference(*inputs)) is not None:
                assert value == expected % 2**32, f"{text} of {list(map(hex, inputs))}"


def drawn(edges, rest):
    """Every pair of edges, then random values."""
    random = np.random.default_rng(0)
    pairs = [(a, b, edges[random.integers(len(edges))]) for a in edges for b in edges]
    return list(zip(*pairs, *rest(random, (COUNT - len(pairs), 3)).tolist(), strict=True))


def integers():
    return drawn(EDGES, lambda random, shape: random.integers(2**32, size=shape))


def floats():
    def rest(random, shape):
        return (random.normal(size=shape) * 2.0 ** random.integers(-20, 20, shape)).astype("f4").view("u4")

    return drawn([bits(each) for each in FLOAT_EDGES], rest)


def signed(x, width=32):
    return (x % 2**width ^ 2 ** (width - 1)) - 2 ** (width - 1)


def number(x, code="f"):
    return struct.unpack(code, (x % 256 ** struct.calcsize(code)).to_bytes(struct.calcsize(code), "little"))[0]


def bits(x, dtype=np.float32):
    with np.errstate(over="ignore"):
        return None if x != x else int.from_bytes(dtype(x).tobytes(), "little")


def rounded_once(a, b, c):
    if not all(map(math.isfinite, (a, b, c))) or (exact := Fraction(a) * Fraction(b) + Fraction(c)) == 0:
        return bits(a * b + c)
    unit = Fraction(2) ** max(math.frexp(exact)[1] - 24, -149)
    return bits(math.copysign(round(exact / unit) * unit, exact))


def truncated(x, low, high):
    return int(min(max(x, low), high))


def permuted(a, b, c):
    source = (a << 32 | b).to_bytes(8, "little")
    table = [*source, *(255 * (source[n] >> 7) for n in (1, 3, 5, 7)), 0]
    return int.from_bytes(bytes(table[n] if n < 13 else 255 for n in c.to_bytes(4, "little")), "little")


def test_integer_instructions(card):
    cases = {
        "v_mul_hi_u32 $0, $1, $2": lambda a, b, c: a * b >> 32,
        "v_mul_hi_i32 $0, $1, $2": lambda a, b, c: signed(a) * signed(b) >> 32,
        "v_mad_i32_i24 $0, $1, $2, $3": lambda a, b, c: signed(a, 24) * signed(b, 24) + c,
        "v_mul_hi_u32_u24 $0, $1, $2": lambda a, b, c: (a % 2**24) * (b % 2**24) >> 32,
        "v_ashrrev_i32 $0, $1, $2": lambda a, b, c: signed(b) >> a % 32,
        "v_lshl_add_u32 $0, $1, $2, $3": lambda a, b, c: (a << b % 32) + c,
        "v_bfe_u32 $0, $1, $2, $3": lambda a, b, c: (a >> b % 32) % 2 ** (c % 32),
        "v_bfe_i32 $0, $1, $2, $3": lambda a, b, c: signed(signed(a) >> b % 32, c % 32) if c % 32 else 0,
        "v_bfi_b32 $0, $1, $2, $3": lambda a, b, c: a & b | ~a & c,
        "v_alignbit_b32 $0, $1, $2, 13": lambda a, b, c: (a << 32 | b) >> 13,
        "v_med3_i32 $0, $1, $2, $3": lambda *x: sorted(map(signed, x))[1],
        "v_bfrev_b32 $0, $1": lambda a, b, c: int(f"{a:032b}"[::-1], 2),
        "v_bcnt_u32_b32 $0, $1, $2": lambda a, b, c: a.bit_count() + b,
        "v_ffbh_u32 $0, $1": lambda a, b, c: 32 - a.bit_length() if a else -1,
        "v_ffbl_b32 $0, $1": lambda a, b, c: (a & -a).bit_length() - 1,
        "v_and_b32 $0, 0x0f0f0f0f, $3\nv_perm_b32 $0, $1, $2, $0": lambda a, b, c: permuted(a, b, c & 0x0F0F0F0F),
        "v_pk_add_u16 $0, $1, $2 op_sel:[1,0] op_sel_hi:[0,1]": lambda a, b, c: (
            ((a >> 16) + b) % 2**16 | (a + (b >> 16)) << 16
        ),
        "v_pk_add_u16 $0, $1, 0.5 op_sel:[0,1]": lambda a, b, c: (a + 0x3F00) % 2**16 | (a >> 16) + 0x3F00 << 16,
        "v_pk_sub_u16 $0, $1, $2 clamp": lambda a, b, c: (
            max(a % 2**16 - b % 2**16, 0) | max((a >> 16) - (b >> 16), 0) << 16
        ),
        "v_dot4_u32_u8 $0, $1, $2, $3": lambda a, b, c: (
            c + sum((a >> n) % 256 * ((b >> n) % 256) for n in (0, 8, 16, 24))
        ),
    }
    check(card, cases, integers())


@pytest.mark.targets(*CDNA)
def test_cdna_zeroes_or_keeps_the_rest_of_a_register(card):
    cases = {
        "v_add_u16 $0, $1, $2": lambda a, b, c: (a + b) % 2**16,
        "v_mad_u16 $0, $1, $2, $2": lambda a, b, c: (a * b + b) % 2**16 | c >> 16 << 16,
        "v_sat_pk_u8_i16 $0, $1": lambda a, b, c: sum(truncated(signed(a >> 2 * n, 16), 0, 255) << n for n in (0, 8)),
        "v_dot2_i32_i16 $0, $1, $2, $3": lambda a, b, c: (
            c + sum(signed(a >> n, 16) * signed(b >> n, 16) for n in (0, 16))
        ),
        "v_dot2_u32_u16 $0, $1, $2, $3": lambda a, b, c: c + a % 2**16 * (b % 2**16) + (a >> 16) * (b >> 16),
        "v_add_u32 $0, $1, $2 clamp": lambda a, b, c: min(a + b, 2**32 - 1),
        "v_add_co_u32 $0, vcc, $1, $2\ns_nop 7\nv_addc_co_u32 $0, vcc, 0, $3, vcc": lambda a, b, c: c + (a + b >> 32),
        "v_add_u32_sdwa $0, sext($1), $2 dst_sel:BYTE_1 dst_unused:UNUSED_PRESERVE src0_sel:BYTE_3 src1_sel:WORD_1": (
            lambda a, b, c: (signed(a >> 24, 8) + (b >> 16)) % 256 << 8 | c & ~0xFF00
        ),
        "v_or_b32_sdwa $0, sext($1), $2 dst_sel:DWORD dst_unused:UNUSED_PAD src0_sel:BYTE_0 src1_sel:BYTE_2": (
            lambda a, b, c: signed(a, 8) | (b >> 16) % 256
        ),
    }
    check(card, cases, integers())


@pytest.mark.targets("gfx950")
def test_truth_tables(card):
    def reference(table):
        return lambda a, b, c: sum(
            (table >> (a >> n & 1) * 4 + (b >> n & 1) * 2 + (c >> n & 1) & 1) << n for n in range(32)
        )

    tables = (0x01, 0x6C, 0xC8, 0xDE, 0xFE)
    check(card, {f"v_bitop3_b32 $0, $1, $2, $3 bitop3:{table}": reference(table) for table in tables}, integers())


def test_float_instructions(card):
    def of_numbers(function):
        return lambda *x: function(*map(number, x))

    cases = {
        "v_fma_f32 $0, $1, $2, $3": rounded_once,
        "v_fma_f32 $0, -$1, |$2|, 0.5": lambda a, b, c: rounded_once(-a, abs(b), 0.5),
        "v_add_f32 $0, $1, $2 clamp": lambda a, b, c: bits(min(max(a + b, 0), 1)) if a + b > 0 else None,
        "v_fma_mix_f32 $0, $1, 2.0, $3 op_sel_hi:[0,1,0]": lambda a, b, c: rounded_once(a, 2.0, c),
        "v_max_f32 $0, $1, $2": lambda a, b, c: bits(max(a, b, key=lambda x: (x, math.copysign(1, x)))),
        "v_cvt_i32_f32 $0, $1": lambda a, b, c: truncated(a, -(2**31), 2**31 - 1),
        "v_cvt_u32_f32 $0, $1": lambda a, b, c: truncated(a, 0, 2**32 - 1),
        "v_rndne_f32 $0, $1": lambda a, b, c: bits(math.copysign(round(a), a) if math.isfinite(a) else a),
        "v_frexp_mant_f32 $0, $1": lambda a, b, c: bits(math.frexp(a)[0]),
        "v_ldexp_f32 $0, $1, -16": lambda a, b, c: bits(a / 2**16),
    }
    if card.architecture.is_rdna:  # Quantising to int8 or int16 compiles to these.
        for kind, low, high in [("i16", -(2**15), 2**15 - 1), ("u16", 0, 2**16 - 1)]:
            cases[f"v_cvt_pk_{kind}_f32 $0, $1, $2"] = lambda a, b, c, low=low, high=high: (
                truncated(a, low, high) % 2**16 | truncated(b, low, high) << 16
            )
    check(card, {text: of_numbers(reference) for text, reference in cases.items()}, floats())


def test_a_fused_multiply_add_is_rounded_once(card):
    """The product lies exactly halfway between two floats, and an addend that fp64 would lose decides."""
    halfway = [bits(1 + 2.0**-12)] * COUNT
    addends = [bits(2.0**-80), bits(-(2.0**-80))] * (COUNT // 2)
    (found,) = execute(card, ["v_fma_f32 $0, $1, $2, $3"], [halfway, halfway, addends])
    assert found[:2] == [bits(1 + 2.0**-11 + 2.0**-23), bits(1 + 2.0**-11)]


def test_moves_between_lanes(card):
    """Each reference gives the lane that is read, or None where the result keeps its old value."""
    moves = {
        "quad_perm:[1,3,0,0]": lambda lane: lane // 4 * 4 + (1, 3, 0, 0)[lane % 4],
        "row_shr:3": lambda lane: lane - 3 if lane % 16 >= 3 else None,
        "row_shl:1 bank_mask:0x5": lambda lane: lane + 1 if lane % 16 // 4 in (0, 2) else None,
        "row_ror:4 row_mask:0x2": lambda lane: 16 + (lane - 4) % 16 if lane // 16 == 1 else None,
        "row_mirror": lambda lane: lane // 16 * 16 + 15 - lane % 16,
    }
    if card.architecture.is_cdna:
        moves["row_bcast:15 row_mask:0xa"] = lambda lane: lane // 16 * 16 - 1 if lane // 16 % 2 else None
        moves["row_bcast:31 row_mask:0xc"] = lambda lane: 31 if lane >= 32 else None
    else:
        moves["row_xmask:5"] = lambda lane: lane ^ 5
    cases = {f"v_mov_b32_dpp $0, $1 {text}": source for text, source in moves.items()}
    wait = "s_wait_dscnt 0" if card.architecture.generation == 12 else "s_waitcnt lgkmcnt(0)"
    cases[f"ds_swizzle_b32 $0, $1 offset:swizzle(SWAP,16)\n{wait}"] = lambda lane: lane ^ 16
    cases[f"ds_swizzle_b32 $0, $1 offset:0x045E\n{wait}"] = lambda lane: (lane & ~1 | 2) ^ 1
    cases[f"ds_swizzle_b32 $0, $1 offset:0x801B\n{wait}"] = lambda lane: lane ^ 3
    cases[f"ds_bpermute_b32 $0, $2, $1\n{wait}"] = lambda lane: lane * 7 % card.architecture.wave_size
    lanes, values = card.architecture.wave_size, list(range(1, COUNT + 1))
    results = execute(card, cases, [values, [4 * (n * 7 % lanes) for n in range(COUNT)], [0] * COUNT])
    for (text, source), found in zip(cases.items(), results, strict=True):
        assert found == [
            0 if source(n % lanes) is None else n - n % lanes + source(n % lanes) + 1 for n in range(COUNT)
        ], text


@pytest.mark.parametrize(
    ("arch", "text"),
    [
        ("gfx1201", "v_add_f32 $0, $1, $2 mul:2"),
        ("gfx90a", "v_mfma_f64_4x4x4f64 v[8:9], v[10:11], v[12:13], 0"),
        ("gfx90a", "v_mfma_f32_16x16x1f32 v[16:31], $1, $2, 0"),
        ("gfx1201", "v_wmma_f16_16x16x16_f16 v[8:11], v[12:15], v[16:19], 1.0"),
    ],
)
def test_a_form_whose_meaning_is_not_known_is_refused(arch, text, card_of):
    with pytest.raises(NotEmulated, match="cannot be emulated"):
        execute(card_of(arch), [text], integers())


@triton.jit
def narrowed(wide_ptr, out_ptr):
    at = tl.arange(0, 64)
    tl.store(out_ptr + at, tl.load(wide_ptr + at).to(tl.float32))


def test_a_kernel_that_flushes_denormals_flushes_a_converted_one(card):
    def launch(wide, out):
        narrowed[(1,)](wide, out, allow_flush_denorm=True)

    out = card.run(launch, torch.tensor([1e-40, 1.5] * 32, dtype=torch.float64), torch.ones(64))[1]
    # Triton 3.8 ignores the option: its kernel's descriptor keeps denormals.
    assert out[:2].tolist() == [np.float32(1e-40) if triton.__version__.startswith("3.8") else 0, 1.5]


@pytest.mark.targets(*RDNA)
def test_a_constant_in_a_product_of_bfloats(card):
    """Triton compiles `x * 0.5` in bf16 to this, with nothing in the upper half of x."""
    (found,) = execute(card, ["v_dot2_bf16_bf16 $0, $1, 0.5, 0"], [[bits(6.0) >> 16] * COUNT, *[[0] * COUNT] * 2])
    assert set(found) == {bits(3.0) >> 16}


@pytest.mark.targets(*RDNA)
def test_a_product_of_bfloats_is_truncated(card):
    """Triton 3.6 to 3.8 compile `a * b` in bf16 to this. Rounding to nearest would give 1.515625."""
    a, b = [bits(1.5) >> 16, bits(-1.5) >> 16] * (COUNT // 2), [bits(1.0078125) >> 16] * COUNT
    (found,) = execute(card, ["v_dot2_bf16_bf16 $0, $1, $2, 0"], [a, b, [0] * COUNT])
    assert found[:2] == [bits(1.5078125) >> 16, bits(-1.5078125) >> 16]


@pytest.mark.targets(*RDNA)
def test_dot_instructions_give_what_radeons_gave(card):
    """A, B and C, then the results of a W7900 and of an R9700, from tests/fixtures/float_dot of AMD's rocjitsu."""
    captures = {
        "f16": [
            (0x48004200, 0x44004800, 0xBF800000, 0x425C0001, 0x425C0000),  # -1 + 3·8 + 8·4
            (0x3C00BC00, 0x3C000000, 0x00000000, 0x3F7FFFFF, 0x3F800000),  # a product of -0 counts
            (0x00000001, 0x3C008001, 0x00000000, 0xA7880000, 0xA7800000),
            (0x3C007E01, 0x3C003C00, 0x00000000, 0xFFC00A3D, 0xFFC00A3D),
        ],
        "bf16": [
            (0x00000001, 0x3F804980, 0x00000000, 0x00000000, 0x07000000),  # a denormal factor
            (0xC395629B, 0xD9633359, 0xDC60025C, 0x5D504185, 0x5D504184),
        ],
    }
    for kind, rows in captures.items():
        columns = np.resize(rows, (COUNT, 5)).T.tolist()
        (found,) = execute(card, [f"v_dot2_f32_{kind} $0, $1, $2, $3"], columns[:3])
        assert found == columns[3 if card.architecture.generation == 11 else 4]


@pytest.mark.targets("gfx1201")
def test_a_dot_product_of_fp8_and_bf8(card):
    """1.5·2 - 2·4 + 448·1 + 0.5·(-0.5) + 10. The two formats read the same byte differently."""
    operands = [[word] * COUNT for word in (0x307EC03C, 0xB83C4440, bits(10.0))]
    assert set(execute(card, ["v_dot4_f32_fp8_bf8 $0, $1, $2, $3"], operands)[0]) == {bits(452.75)}


def fields(x, width, is_signed=False):
    return [signed(x >> n, width) if is_signed else (x >> n) % 2**width for n in range(0, 32, width)]


def distance(a, b, width):
    return sum(abs(x - y) for x, y in zip(fields(a, width), fields(b, width), strict=True))


def test_sums_over_fields_and_clamped_borrows(card):
    def dot(a, b, signs):
        return sum(x * y for x, y in zip(fields(a, 4, signs[0]), fields(b, 4, signs[1]), strict=True))

    vcc = "vcc" if card.architecture.is_cdna else "vcc_lo"
    cases = {
        "v_sad_u8 $0, $1, $2, $3": lambda a, b, c: distance(a, b, 8) + c,
        "v_sad_hi_u8 $0, $1, $2, $3": lambda a, b, c: (distance(a, b, 8) << 16) + c,
        "v_sad_u16 $0, $1, $2, $3": lambda a, b, c: distance(a, b, 16) + c,
        "v_sad_u32 $0, $1, $2, $3 clamp": lambda a, b, c: min(abs(a - b) + c, 2**32 - 1),
        "v_msad_u8 $0, $1, $2, $3": lambda a, b, c: (
            c + sum(abs(x - y) for x, y in zip(fields(a, 8), fields(b, 8), strict=True) if y)
        ),
        "v_dot8_u32_u4 $0, $1, $2, $3": lambda a, b, c: dot(a, b, (False, False)) + c,
        "v_dot8_u32_u4 $0, $1, $2, $3 clamp": lambda a, b, c: min(dot(a, b, (False, False)) + c, 2**32 - 1),
        f"v_subrev_co_u32 $0, {vcc}, $1, $2 clamp": lambda a, b, c: max(b - a, 0),
    }
    if card.architecture.is_cdna:
        cases["v_dot8_i32_i4 $0, $1, $2, $3"] = lambda a, b, c: dot(a, b, (True, True)) + c
    else:
        cases["v_dot8_i32_iu4 $0, $1, $2, $3 neg_lo:[0,1,0]"] = lambda a, b, c: dot(a, b, (False, True)) + c
    check(card, cases, integers())


def test_conversions_to_bytes_and_to_fractions_of_one(card):
    def pair(low, largest):
        return lambda *x: sum(round(min(max(number(x[n]), low), 1) * largest) % 2**16 << 16 * n for n in (0, 1))

    name = "v_cvt_pknorm" if card.architecture.is_cdna else "v_cvt_pk_norm"
    cases = {
        f"{name}_i16_f32 $0, $1, $2": pair(-1, 32767),
        f"{name}_u16_f32 $0, $1, $2": pair(0, 65535),
        "v_cvt_pk_u8_f32 $0, $1, 2, $3": lambda a, b, c: c & ~0xFF0000 | round(min(max(number(a), 0), 255)) << 16,
    }
    check(card, cases, floats())


def test_halves_as_fractions_of_one(one_wave):
    halves = np.linspace(-1.25, 1.25, 32).astype("f2")
    text = "v_cvt_norm_i16_f16 v0.l, v32.l\nv_cvt_norm_u16_f16 v0.h, v32.l"
    found = one_wave("gfx1100", text, {32: halves.view("u2").astype("u4")[:, None]})[:, 0].tolist()
    assert [signed(each, 16) for each in found] == [round(min(max(x, -1), 1) * 32767) for x in halves.tolist()]
    assert [each >> 16 for each in found] == [round(min(max(x, 0), 1) * 65535) for x in halves.tolist()]


@pytest.mark.targets("gfx1100", "gfx1151")
def test_a_product_for_lighting_and_an_output_modifier_in_ieee_mode(card):
    def lighting(a, b, c):
        a, b, c = map(number, (a, b, c))
        return 0xFF7FFFFF if b == -math.inf or c <= 0 else bits(a * b) if a and b else 0

    cases = {
        "v_mullit_f32 $0, $1, $2, $3": lighting,
        "v_add_f32 $0, $1, 1.0 mul:2": lambda a, b, c: bits(number(a) + 1),
    }
    check(card, cases, floats())


def test_the_helpers_of_division_at_the_ends_of_the_range(card):
    """A denominator and a numerator, whether the scaling must be undone, and the scaled numerator."""
    rows = [
        (1.0, 2.0**-95, 0, 2.0**-95), (1.0, 2.0**-96, 1, 2.0**-32), (2.0**-96, 1.0, 1, 1.0),
        (2.0**-100, 2.0**-103, 0, 2.0**-39), (2.0**126, 2.0**40, 0, 2.0**-24), (0.0, 1.0, 1, -math.nan),
        (1.0, 0.0, 1, -math.nan),
    ]  # fmt: skip
    below, above, undone, scaled = np.resize(rows, (COUNT, 4)).T.astype("f4")
    vcc = "vcc" if card.architecture.is_cdna else "vcc_lo"
    scale = f"v_div_scale_f32 $0, {vcc}, $2, $1, $2"
    texts = [scale, f"{scale}\ns_nop 7\nv_cndmask_b32_e64 $0, 0, 1, {vcc}", "v_div_fixup_f32 $0, $3, -1.0, 1.0"]
    found = execute(card, texts, [below.view("u4"), above.view("u4"), [0x7FC00000] * COUNT])
    assert found == [scaled.view("u4").tolist(), undone.tolist(), [bits(-math.inf)] * COUNT]


def test_quads_of_a_mask(one_wave):
    text = "s_mov_b32 s8, 0x80010F20\ns_mov_b32 s9, 0x40000000\ns_wqm_b32 s10, s8\ns_quadmask_b64 s[12:13], s[8:9]"
    found = one_wave("gfx1100", f"{text}\nv_mov_b32 v0, s10\nv_mov_b32 v1, s12", {32: np.zeros((32, 1), "u4")})
    assert found[0, :2].tolist() == [0xF00F0FF0, 0b1000_0000_1001_0110]


def test_a_literal_that_could_have_been_an_inline_constant(one_wave):
    text = "v_add_nc_u32_e32 v0, lit(0x5), v32\nv_cvt_f32_f64_e32 v1, lit(0x3ff00000)"
    assert one_wave("gfx1100", text, {32: np.ones((32, 1), "u4")})[0, :2].tolist() == [6, bits(1.0)]


def test_two_exchanges_in_lds(one_wave):
    lane = np.arange(32, dtype="u4")[:, None]
    text = """ds_store_2addr_stride64_b32 v32, v33, v34 offset1:2
        ds_storexchg_2addr_stride64_rtn_b32 v[0:1], v32, v35, v36 offset0:2
        ds_load_2addr_b32 v[2:3], v32 offset1:128
        s_waitcnt lgkmcnt(0)"""
    found = one_wave("gfx1100", text, {32: np.hstack([4 * lane, lane + np.arange(100, 500, 100, "u4")])})
    assert (found[:, :4] == lane + np.array([200, 100, 400, 300])).all()


@pytest.mark.targets("gfx1201")
def test_each_lane_chooses_a_lane_of_its_row_or_of_the_other(card):
    values, choices = list(range(COUNT)), [n * 7 % 50 for n in range(COUNT)]
    texts = ["v_permlane16_var_b32 $0, $1, $2", "v_permlanex16_var_b32 $0, $1, $2"]
    own, other = execute(card, texts, [values, choices, [0] * COUNT])
    assert own == [n - n % 16 + choices[n] % 16 for n in values]
    assert other == [n ^ 16 for n in own]


@pytest.mark.targets("gfx1201")
def test_waiting_until_idle_waits_for_a_result(card):
    text = "ds_swizzle_b32 $0, $1 offset:swizzle(SWAP,1)\ns_wait_idle"
    assert execute(card, [text], [list(range(COUNT))] * 3) == [[n ^ 1 for n in range(COUNT)]]
