"""What the scalar instructions compute."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from rooflab.emulator.instructions import numbers
from rooflab.emulator.instructions.table import row, same
from rooflab.emulator.instructions.vector import (
    BITWISE,
    FLOAT_RELATIONS,
    RELATIONS,
    add_carry,
    multiply_high,
    subtract_borrow,
)
from rooflab.emulator.registers import select


def _nonzero(function: Callable[..., np.ndarray]) -> Callable[..., Any]:
    return lambda *inputs: (result := function(*inputs), result != 0)


def _shift_add(shift: int) -> Callable[..., Any]:
    return lambda a, b: (total := (a.astype(np.uint64) << shift) + b, total >> 32 != 0)


def _whole_quads(mask: np.ndarray) -> np.ndarray:
    """All four lanes of each quad that has one."""
    return ((mask | mask >> 1 | mask >> 2 | mask >> 3) & np.iinfo(mask.dtype).max // 15) * 15


def _quads(mask: np.ndarray) -> np.ndarray:
    """A bit for each quad that has a lane."""
    whole = _whole_quads(mask)
    return sum((whole >> 3 * n & 1 << n for n in range(1, 2 * mask.itemsize)), whole & 1)


def _integers(bits: int) -> None:
    u, i, b = f"u{bits}", f"i{bits}", f"b{bits}"
    exec_ = f"{u}@exec" + "_lo" * (bits == 32)

    def bit(n: np.ndarray) -> np.ndarray:
        return np.ones(1, f"u{bits // 8}") << (n & (bits - 1))

    row(f"s_mov_{b}", f"{u} <- {u}", same, traits="upward")
    row(f"s_cmov_{b}", f"{u} <- {u} {u}@0 b@scc", lambda new, old, scc: select(scc, new, old))
    row(f"s_cselect_{b}", f"{u} <- {u} {u} b@scc", lambda yes, no, scc: select(scc, yes, no))
    row(f"s_not_{b}", f"{u} b@scc <- {u}", _nonzero(operator.invert))
    row(f"s_wqm_{b}", f"{u} b@scc <- {u}", _nonzero(_whole_quads))
    row(f"s_quadmask_{b}", f"{u} b@scc <- {u}", _nonzero(_quads))
    row(f"s_brev_{b}", f"{u} <- {u}", numbers.reverse_bits)
    row(f"s_bcnt1_i32_{b}", f"u32 b@scc <- {u}", _nonzero(numbers.count_ones))
    row(f"s_bcnt0_i32_{b}", f"u32 b@scc <- {u}", _nonzero(lambda a: numbers.count_ones(~a)))
    row(f"s_ff1_i32_{b} s_ctz_i32_{b}", f"i32 <- {u}", numbers.trailing_zeros)
    row(f"s_flbit_i32_{b} s_clz_i32_{u}", f"i32 <- {u}", numbers.leading_zeros)
    row(f"s_bitset0_{b}", f"{u} <- u32 {u}@0", lambda n, old: old & ~bit(n))
    row(f"s_bitset1_{b}", f"{u} <- u32 {u}@0", lambda n, old: old | bit(n))
    row(f"s_bitcmp0_{b}", f"b@scc <- {u} u32", lambda a, n: a & bit(n) == 0)
    row(f"s_bitcmp1_{b}", f"b@scc <- {u} u32", lambda a, n: a & bit(n) != 0)
    row(f"s_bfm_{b}", f"{u} <- u32 u32", lambda width, n: (bit(width) - 1) * bit(n))
    row(f"s_lshl_{b}", f"{u} b@scc <- {u} u32", _nonzero(lambda a, n: a << (n & (bits - 1))), traits="upward")
    row(f"s_lshr_{b}", f"{u} b@scc <- {u} u32", _nonzero(lambda a, n: a >> (n & (bits - 1))))
    row(f"s_ashr_{i}", f"{i} b@scc <- {i} i32", _nonzero(lambda a, n: a >> (n & (bits - 1))))
    for kind in (u, i):
        field = _nonzero(lambda a, where: numbers.bit_field(a, where, where >> 16 & 127))
        row(f"s_bfe_{kind}", f"{kind} b@scc <- {kind} u32", field)
        for name, relation in RELATIONS.items():
            row(f"s_cmp_{name}_{kind}", f"b@scc <- {kind} {kind}", relation, traits="compares")
    for names, function in BITWISE.items():
        for name in names.split():
            row(f"s_{name}_{b}", f"{u} b@scc <- {u} {u}", _nonzero(function))
            saving = f"{u} {exec_} b@scc <- {u} {exec_}"
            row(f"s_{name}_saveexec_{b}", saving, lambda a, old, f=function: (old, new := f(a, old), new != 0))
            row(f"s_{name}_wrexec_{b}", saving, lambda a, old, f=function: (new := f(a, old), new, new != 0))


_integers(32)
_integers(64)
for _name, _relation in RELATIONS.items():
    row(f"s_cmpk_{_name}_i32", "b@scc <- i32 i16", _relation, traits="compares")
    row(f"s_cmpk_{_name}_u32", "b@scc <- u32 u16", _relation, traits="compares")

row("s_movk_i32", "i32 <- i16", same)
row("s_cmovk_i32", "i32 <- i16 i32@0 b@scc", lambda new, old, scc: np.where(scc, new, old))
row("s_add_u32 s_add_co_u32", "u32 b@scc <- u32 u32", add_carry)
row("s_sub_u32 s_sub_co_u32", "u32 b@scc <- u32 u32", subtract_borrow)
row("s_addc_u32 s_add_co_ci_u32", "u32 b@scc <- u32 u32 b@scc", add_carry)
row("s_subb_u32 s_sub_co_ci_u32", "u32 b@scc <- u32 u32 b@scc", subtract_borrow)
row("s_add_i32 s_add_co_i32", "i32 b@scc <- i32 i32", lambda a, b: (c := a + b, (c < a) != (b < 0)))
row("s_addk_i32 s_addk_co_i32", "i32 b@scc <- i16 i32@0", lambda b, a: (c := a + b, (c < a) != (b < 0)))
row("s_sub_i32 s_sub_co_i32", "i32 b@scc <- i32 i32", lambda a, b: (c := a - b, (c > a) != (b < 0)))
row("s_add_nc_u64", "u64 <- u64 u64", operator.add, traits="upward")
row("s_sub_nc_u64", "u64 <- u64 u64", operator.sub, traits="upward")
row("s_mul_u64", "u64 <- u64 u64", operator.mul, traits="upward")
row("s_mul_i32", "i32 <- i32 i32", operator.mul)
row("s_mulk_i32", "i32 <- i16 i32@0", operator.mul)
row("s_abs_i32", "i32 b@scc <- i32", _nonzero(np.abs))
row("s_absdiff_i32", "i32 b@scc <- i32 i32", _nonzero(lambda a, b: np.abs(a - b)))
row("s_sext_i32_i8", "i32 <- i32", lambda a: a.astype(np.int8))
row("s_sext_i32_i16", "i32 <- i16", same)
row("s_flbit_i32 s_cls_i32", "i32 <- i32", numbers.leading_zeros)
row("s_flbit_i32_i64 s_cls_i32_i64", "i32 <- i64", numbers.leading_zeros)
row("s_pack_ll_b32_b16", "u32 <- u32 u32", lambda a, b: a & 0xFFFF | b << 16)
row("s_pack_lh_b32_b16", "u32 <- u32 u32", lambda a, b: a & 0xFFFF | b & 0xFFFF0000)
row("s_pack_hl_b32_b16", "u32 <- u32 u32", lambda a, b: a >> 16 | b << 16)
row("s_pack_hh_b32_b16", "u32 <- u32 u32", lambda a, b: a >> 16 | b & 0xFFFF0000)
for _shift in range(1, 5):
    row(f"s_lshl{_shift}_add_u32", "u32 b@scc <- u32 u32", _shift_add(_shift))
for _t in ("u32", "i32"):
    row(f"s_mul_hi_{_t}", f"{_t} <- {_t} {_t}", multiply_high)
    row(f"s_min_{_t}", f"{_t} b@scc <- {_t} {_t}", lambda a, b: (np.minimum(a, b), a < b), traits="compares")
    row(f"s_max_{_t}", f"{_t} b@scc <- {_t} {_t}", lambda a, b: (np.maximum(a, b), a >= b), traits="compares")

# RDNA3.5 and RDNA4's scalar floats. Those that have a vector twin take its row.
row("s_cvt_hi_f32_f16", "f32 <- u32", lambda a: numbers.from_half(a >> 16))
for _t in ("f16", "f32"):
    for _name, _relation in FLOAT_RELATIONS.items():
        row(f"s_cmp_{_name}_{_t}", f"b@scc <- {_t} {_t}", _relation)
