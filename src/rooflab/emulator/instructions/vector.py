"""What the vector instructions compute in each lane. The meanings are those of AMD's ISA guides."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from rooflab.emulator.instructions import numbers
from rooflab.emulator.instructions.numbers import Array, fma, from_bfloat, from_half, saturate
from rooflab.emulator.instructions.table import row, same
from rooflab.emulator.registers import select

Function = Callable[..., Any]
RELATIONS: dict[str, Function] = {
    "lt": operator.lt, "le": operator.le, "eq": operator.eq, "ne": operator.ne, "lg": operator.ne, "ge": operator.ge,
    "gt": operator.gt,
}  # fmt: skip
_ORDERED: dict[str, Function] = {**RELATIONS, "lg": lambda a, b: (a < b) | (a > b)}
FLOAT_RELATIONS: dict[str, Function] = {
    **_ORDERED,
    **{f"n{name}": lambda a, b, holds=holds: ~holds(a, b) for name, holds in _ORDERED.items()},
    "o": lambda a, b: (a == a) & (b == b),
    "u": lambda a, b: (a != a) | (b != b),
}
BITWISE: dict[str, Function] = {
    "and": operator.and_, "or": operator.or_, "xor": operator.xor, "xnor": lambda a, b: ~(a ^ b),
    "nand": lambda a, b: ~(a & b), "nor": lambda a, b: ~(a | b), "andn1 and_not0": lambda a, b: ~a & b,
    "andn2 and_not1": lambda a, b: a & ~b, "orn1 or_not0": lambda a, b: ~a | b, "orn2 or_not1": lambda a, b: a | ~b,
}  # fmt: skip


def add_carry(a: Array, b: Array, carry: Array | None = None) -> tuple[Array, Array]:
    total = a + b
    return (total, total < a) if carry is None else (more := total + carry, (total < a) | (more < total))


def subtract_borrow(a: Array, b: Array, borrow: Array | None = None) -> tuple[Array, Array]:
    return (a - b, a < b) if borrow is None else (a - b - borrow, (a < b) | (a == b) & borrow)


def _subtract_first(a: Array, b: Array, borrow: Array | None = None) -> tuple[Array, Array]:
    return subtract_borrow(b, a, borrow)


def multiply_high(a: Array, b: Array) -> Array:
    return a.astype(f"{a.dtype.kind}8") * b >> 32


def _low24(a: Array) -> Array:
    return a << 8 >> 8


def _chain(first: Function, second: Function) -> Function:
    return lambda a, b, c: second(first(a, b), c)


def _wide_mad(a: Array, b: Array, c: Array) -> tuple[Array, Array]:
    product = a.astype(c.dtype) * b
    total = product + c
    return total, total < c if c.dtype.kind == "u" else np.where((product ^ c) < 0, total, c) < 0


def _unfused(a: Array, b: Array, c: Array) -> Array:
    """CDNA2's multiply-add, which rounds twice and flushes denormals."""
    flush = numbers.flush
    return flush(flush(flush(a) * flush(b)) + flush(c))


def _pair(low: Array, high: Array) -> Array:
    return low.astype(np.uint32, copy=False) & 0xFFFF | high.astype(np.uint32, copy=False) << 16


def _shift_to_bytes(dtype: np.dtype, a: Array, b: Array, n: Array) -> Array:
    return _join([saturate(x >> (n & 31), dtype).view(np.uint8) for x in (a, b)], 8)


def _integers(bits: int) -> None:
    u, i, b = f"u{bits}", f"i{bits}", f"b{bits}"
    count = min(bits, 32)
    row(f"v_mov_{b}", f"{u} <- {u}", same, traits="upward")
    row(f"v_not_{b}", f"{u} <- {u}", operator.invert)
    row(f"v_swap_{b}", f"{u} {u} <- {u}@0 {u}@1", lambda a, b: (b, a))
    row(f"v_cndmask_{b}", f"{u} <- {u} {u} m", lambda no, yes, mask: select(mask, yes, no))
    row(f"v_lshlrev_{b}", f"{u} <- u{count} {u}", lambda n, a: a << (n & (bits - 1)), traits="upward")
    row(f"v_lshrrev_{b}", f"{u} <- u{count} {u}", lambda n, a: a >> (n & (bits - 1)))
    row(f"v_ashrrev_{i}", f"{i} <- i{count} {i}", lambda n, a: a >> (n & (bits - 1)))
    for name in ("and", "or", "xor", "xnor"):
        row(f"v_{name}_{b}", f"{u} <- {u} {u}", BITWISE[name])
    for t in (u, i):
        two, three, keeps = f"{t} <- {t} {t}", f"{t} <- {t} {t} {t}", "keeps" * (t == i)
        for name, relation in RELATIONS.items():
            row(f"v_cmp_{name}_{t}", f"m <- {t} {t}", relation, traits="compares")
        row(f"v_add_{t} v_add_nc_{t}", two, operator.add, traits=f"saturates {keeps}")
        row(f"v_sub_{t} v_sub_nc_{t}", two, operator.sub, traits=f"saturates {keeps}")
        row(f"v_subrev_{t} v_subrev_nc_{t}", two, lambda a, b: b - a, traits="saturates")
        row(f"v_mul_lo_{t}", two, operator.mul)
        row(f"v_mad_{t}", three, lambda a, b, c: a * b + c, traits="saturates keeps")
        row(f"v_mad_legacy_{t}", three, lambda a, b, c: a * b + c, traits="saturates")
        row(f"v_min_{t}", two, np.minimum, traits="compares")
        row(f"v_max_{t}", two, np.maximum, traits="compares")
        row(f"v_min3_{t}", three, _chain(np.minimum, np.minimum), traits="keeps")
        row(f"v_max3_{t}", three, _chain(np.maximum, np.maximum), traits="keeps")
        row(f"v_minmax_{t}", three, _chain(np.minimum, np.maximum))
        row(f"v_maxmin_{t}", three, _chain(np.maximum, np.minimum))
        row(f"v_med3_{t}", three, lambda a, b, c: np.clip(c, np.minimum(a, b), np.maximum(a, b)), traits="keeps")


def _accurate(function: Function) -> Function:
    """Rounded from a wider type. In fp32 these instructions flush denormals, whatever the mode."""

    def compute(x: Array) -> Array:
        if x.dtype == np.float32:
            return numbers.flush(function(numbers.flush(x).astype(np.float64)).astype(np.float32))
        return function(x.astype(np.float64))

    return compute


def _floats(bits: int) -> None:
    t, count = f"f{bits}", "i16" if bits == 16 else "i32"
    one, two, three = f"{t} <- {t}", f"{t} <- {t} {t}", f"{t} <- {t} {t} {t}"
    below_one = np.nextafter(np.ones(1, f"f{bits // 8}"), 0)
    row(f"v_add_{t}", two, operator.add, 1)
    row(f"v_sub_{t}", two, operator.sub, 1)
    row(f"v_subrev_{t}", two, lambda a, b: b - a, 1)
    row(f"v_mul_{t}", two, operator.mul, 1)
    row(f"v_fma_{t} v_fmaak_{t} v_fmamk_{t}", three, fma, 2, "keeps")
    row(f"v_fmac_{t}", f"{two} {t}@0", fma, 2)
    row(f"v_ldexp_{t}", f"{one} {count}", np.ldexp)
    row(f"v_frexp_mant_{t}", one, lambda x: np.frexp(x)[0])
    row(f"v_frexp_exp_{count}_{t}", f"{count} <- {t}", lambda x: np.frexp(x)[1] * np.isfinite(x))
    row(f"v_fract_{t}", one, lambda x: np.minimum(x - np.floor(x), below_one))
    row(f"v_div_scale_{t}", f"{t} m <- {t} {t} {t}", numbers.divide_scale)
    row(f"v_div_fmas_{t}", f"{three} m@vcc", numbers.divide_fma, 2)
    row(f"v_div_fixup_{t}", three, numbers.divide_fixup, traits="keeps")
    row(f"v_med3_{t} v_med3_num_{t}", three, numbers.median, traits="keeps")
    row(f"v_cmp_class_{t}", f"m <- {t} u{min(bits, 32)}", numbers.is_class)
    for name, relation in FLOAT_RELATIONS.items():
        row(f"v_cmp_{name}_{t}", f"m <- {t} {t}", relation)
    for name, rounding in {"floor": np.floor, "ceil": np.ceil, "trunc": np.trunc, "rndne": np.rint}.items():
        row(f"v_{name}_{t}", one, rounding)
    transcendental: dict[str, Function] = {
        "rcp": np.reciprocal, "rcp_iflag": np.reciprocal, "sqrt": np.sqrt, "rsq": lambda x: 1 / np.sqrt(x),
        "exp": np.exp2, "log": np.log2, "sin": lambda x: np.sin(2 * np.pi * (x - np.rint(x))),
        "cos": lambda x: np.cos(2 * np.pi * (x - np.rint(x))),
    }  # fmt: skip
    for name, function in transcendental.items():
        row(f"v_{name}_{t} v_s_{name}_{t}", one, _accurate(function), 1)
    # `min` and `min_num` pass over a NaN; `minimum` returns it.
    least = functools.partial(numbers.extreme, np.minimum, np.bitwise_or)
    most = functools.partial(numbers.extreme, np.maximum, np.bitwise_and)
    for ending, mark, picks in [
        ("", "", (numbers.minimum, numbers.maximum)), ("", "_num", (numbers.minimum, numbers.maximum)),
        ("imum", "", (least, most)),
    ]:  # fmt: skip
        names = f"min{ending}", f"max{ending}"
        for first in (0, 1):
            row(f"v_{names[first]}{mark}_{t}", two, picks[first])
            row(f"v_{names[first]}3{mark}_{t}", three, _chain(picks[first], picks[first]), traits="keeps")
            row(f"v_{names[first]}{names[1 - first]}{mark}_{t}", three, _chain(picks[first], picks[1 - first]))


for _bits in (16, 32, 64):
    _integers(_bits)
    _floats(_bits)

_TWO, _THREE = "u32 <- u32 u32", "u32 <- u32 u32 u32"
row("v_accvgpr_read_b32 v_accvgpr_write_b32 v_accvgpr_mov_b32", "u32 <- u32", same)
row("v_add_co_u32", "u32 m <- u32 u32", add_carry, traits="carries")
row("v_sub_co_u32", "u32 m <- u32 u32", subtract_borrow, traits="carries")
row("v_subrev_co_u32", "u32 m <- u32 u32", _subtract_first, traits="carries")
row("v_addc_co_u32 v_add_co_ci_u32", "u32 m <- u32 u32 m", add_carry, traits="carries")
row("v_subb_co_u32 v_sub_co_ci_u32", "u32 m <- u32 u32 m", subtract_borrow, traits="carries")
row("v_subbrev_co_u32 v_subrev_co_ci_u32", "u32 m <- u32 u32 m", _subtract_first, traits="carries")
row("v_add3_u32", _THREE, _chain(operator.add, operator.add))
row("v_or3_b32", _THREE, _chain(operator.or_, operator.or_))
row("v_xor3_b32", _THREE, _chain(operator.xor, operator.xor))
row("v_and_or_b32", _THREE, _chain(operator.and_, operator.or_))
row("v_xad_u32", _THREE, _chain(operator.xor, operator.add))
row("v_lshl_or_b32", _THREE, lambda a, n, b: a << (n & 31) | b)
row("v_lshl_add_u32", _THREE, lambda a, n, b: (a << (n & 31)) + b)
row("v_add_lshl_u32", _THREE, lambda a, b, n: (a + b) << (n & 31))
row("v_lshl_add_u64", "u64 <- u64 u32 u64", lambda a, n, b: (a << (n & 7)) + b, traits="upward")
row("v_bfi_b32", _THREE, lambda mask, a, b: b ^ (a ^ b) & mask)
row("v_bfm_b32", _TWO, lambda width, n: ((1 << (width & 31)) - 1) << (n & 31))
row("v_alignbit_b32", _THREE, lambda high, low, n: high << (32 - (n & 31)) | low >> (n & 31))
row("v_alignbyte_b32", _THREE, lambda high, low, n: high << (32 - 8 * (n & 3)) | low >> 8 * (n & 3))
row("v_perm_b32", _THREE, numbers.permute_bytes)
row("v_bfrev_b32", "u32 <- u32", numbers.reverse_bits)
row("v_bcnt_u32_b32", _TWO, lambda a, b: numbers.count_ones(a) + b)
row("v_ffbh_u32 v_clz_i32_u32", "i32 <- u32", numbers.leading_zeros)
row("v_ffbh_i32 v_cls_i32", "i32 <- i32", numbers.leading_zeros)
row("v_ffbl_b32 v_ctz_i32_b32", "i32 <- u32", numbers.trailing_zeros)
row("v_pack_b32_f16", "u32 <- u16 u16", _pair)
row("v_mad_f32 v_madak_f32 v_madmk_f32", "f32 <- f32 f32 f32", _unfused, 2)
row("v_mac_f32", "f32 <- f32 f32 f32@0", _unfused, 2)
row("v_trig_preop_f64", "f64 <- f64 u32", numbers.trig_preop)
row("v_mul_legacy_f32 v_mul_dx9_zero_f32", "f32 <- f32 f32", lambda a, b: np.where((a == 0) | (b == 0), 0, a * b), 1)
for _s in "ui":
    _t, _h = f"{_s}32", f"{_s}16"
    row(f"v_bfe_{_t}", f"{_t} <- {_t} u32 u32", lambda a, offset, width: numbers.bit_field(a, offset, width & 31))
    row(f"v_mul_hi_{_t}", f"{_t} <- {_t} {_t}", multiply_high)
    row(f"v_mul_{_t}_{_s}24", f"{_t} <- {_t} {_t}", lambda a, b: _low24(a) * _low24(b))
    row(f"v_mul_hi_{_t}_{_s}24", f"{_t} <- {_t} {_t}", lambda a, b: multiply_high(_low24(a), _low24(b)))
    row(f"v_mad_{_t}_{_s}24", f"{_t} <- {_t} {_t} {_t}", lambda a, b, c: _low24(a) * _low24(b) + c)
    row(f"v_mad_{_t}_{_h}", f"{_t} <- {_h} {_h} {_t}", lambda a, b, c: a.astype(c.dtype) * b + c, traits="saturates")
    row(f"v_mad_{_s}64_{_t} v_mad_co_{_s}64_{_t}", f"{_s}64 m <- {_t} {_t} {_s}64", _wide_mad, traits="upward")
    row(f"v_cvt_{_t}_{_h}", f"{_t} <- {_h}", same)
    _short = np.dtype(f"{_s}2")
    for _w in (_t, "f32"):
        row(f"v_cvt_pk_{_h}_{_w}", f"u32 <- {_w} {_w}", lambda a, b, to=_short: _pair(saturate(a, to), saturate(b, to)))
    for _integer, _float in [(_t, "f32"), (_t, "f64"), (_h, "f16")]:
        row(f"v_cvt_{_float}_{_integer}", f"{_float} <- {_integer}", same)
        _to = functools.partial(saturate, dtype=_short if _integer == _h else f"{_s}4")
        row(f"v_cvt_{_integer}_{_float}", f"{_integer} <- {_float}", _to)
    _narrowing = functools.partial(_shift_to_bytes, np.dtype(f"{_s}1"))
    row(f"v_ashr_pk_{_s}8_i32", "u16 <- i32 i32 i32", _narrowing, traits="keeps")

row("v_sat_pk_u8_i16", "u16 <- i32", lambda a: _join([saturate(half >> 16, np.uint8) for half in (a << 16, a)], 8))
row("v_cvt_f32_f16", "f32 <- u16", from_half)
row("v_cvt_f32_bf16", "f32 <- u16", from_bfloat)
row("v_cvt_f16_f32", "f16 <- f32", same)
row("v_cvt_f32_f64", "f32 <- f64", lambda x: x.astype(np.float32))
row("v_cvt_f64_f32", "f64 <- f32", same)
row("v_cvt_flr_i32_f32 v_cvt_floor_i32_f32", "i32 <- f32", lambda x: saturate(np.floor(x), np.int32))
row("v_cvt_rpi_i32_f32 v_cvt_nearest_i32_f32", "i32 <- f32", lambda x: saturate(np.floor(x + 0.5), np.int32))
row("v_cvt_pk_bf16_f32", "u32 <- f32 f32", lambda a, b: _pair(numbers.to_bfloat(a), numbers.to_bfloat(b)))
row("v_cvt_pk_f16_f32", "u32 <- f32 f32", lambda a, b: _pair(_half_bits(a), _half_bits(b)))
row(
    "v_cvt_pkrtz_f16_f32 v_cvt_pk_rtz_f16_f32", "u32 <- f32 f32",
    lambda a, b: _pair(numbers.half_towards_zero(a), numbers.half_towards_zero(b)),
)  # fmt: skip
for _n in range(4):
    row(f"v_cvt_f32_ubyte{_n}", "f32 <- u32", lambda a, shift=8 * _n: a >> shift & 255)


def _half_bits(x: Array) -> Array:
    return x.astype(np.float16).view(np.uint16)


def _join(codes: list[Array], bits: int) -> Array:
    return codes[0].astype(np.uint32) | codes[1].astype(np.uint32) << bits


def _low_half(bits: Array) -> Array:
    return from_half(bits & 0xFFFF)


def _narrow(name: str, family: str, form: numbers.Narrow) -> None:
    """Conversions of a pair at a time. MODE's bit 23, FP16_OVFL, makes them clamp. A scale counts by its exponent."""
    pair = f"u{2 * form.bits}"

    def encode(a: Array, b: Array, mode: Array, infinity: bool = True) -> Array:
        return _join([form.encode(x, (mode >> 23 & 1 != 0) & (infinity | np.isfinite(x))) for x in (a, b)], form.bits)

    def decode(codes: Array, scale: Array | int = 1) -> list[Array]:
        return [(form.decode(each) * scale).astype(np.float32) for each in (codes, codes >> form.bits)]

    def two_floats(low: Array, high: Array) -> Array:
        return high.view(np.uint32).astype(np.uint64) << 32 | low.view(np.uint32)

    def factor(scale: Array) -> Array:
        return numbers.power_of_two(scale >> 23 & 255)

    row(f"v_cvt_f32_{name}.{family}", "f32 <- u8", form.decode)
    row(f"v_cvt_pk_f32_{name}.{family}", f"u64 <- {pair}", lambda codes: two_floats(*decode(codes)))
    row(f"v_cvt_pk_{name}_f32.{family}", f"{pair} <- f32 f32 u32@mode", encode, traits="keeps")
    # RDNA4 does not clamp infinity, as Triton's own tests record.
    finite = functools.partial(encode, infinity=False)
    row(f"v_cvt_pk_{name}_f32.{family}.12", f"{pair} <- f32 f32 u32@mode", finite, traits="keeps")
    scaled = "v_cvt_scalef32"
    row(f"{scaled}_f32_{name}.{family}", "f32 <- u8 u32", lambda code, scale: form.decode(code) * factor(scale))
    row(
        f"{scaled}_pk_f32_{name}.{family}", f"u64 <- {pair} u32", lambda codes, s: two_floats(*decode(codes, factor(s)))
    )
    row(
        f"{scaled}_pk_{name}_f32.{family}", f"{pair} <- f32 f32 u32 u32@mode",
        lambda a, b, scale, mode: encode(a / factor(scale), b / factor(scale), mode), traits="keeps",
    )  # fmt: skip
    for t, widen, narrow in [("f16", _low_half, _half_bits), ("bf16", from_bfloat, numbers.to_bfloat)]:
        row(
            f"{scaled}_pk_{t}_{name}.{family}", f"u32 <- {pair} u32",
            lambda codes, scale, narrow=narrow: _pair(*map(narrow, decode(codes, factor(scale)))),
        )  # fmt: skip
        row(
            f"{scaled}_pk_{name}_{t}.{family}", f"{pair} <- u32 u32 u32@mode",
            lambda x, s, mode, widen=widen: encode(widen(x) / factor(s), widen(x >> 16) / factor(s), mode),
            traits="keeps",
        )  # fmt: skip


for _family, _forms in numbers.NARROW.items():
    for _name, _form in _forms.items():
        if _form.bits != 6:
            _narrow(_name, _family, _form)
