"""The dot instructions: in each lane, a sum of the products of two registers' fields, plus an accumulator."""

import functools

import numpy as np

from rooflab.emulator.instructions import numbers, sums
from rooflab.emulator.instructions.numbers import Array
from rooflab.emulator.instructions.table import row
from rooflab.hardware.architectures import ARCHITECTURES


def _of_integers(bits: int, a: Array, b: Array, c: Array) -> Array:
    """Each operand's fields are signed if it is."""
    down = 32 - bits
    return sum(((a << n >> down).astype(np.int64) * (b << n >> down) for n in range(0, 32, bits)), c)


def _factors(kind: str, word: Array) -> Array:
    """A register's fields as fp32, along a new first axis."""
    if kind in ("fp8", "bf8"):
        return numbers.NARROW["ocp"][kind].decode(np.stack([word >> n for n in range(0, 32, 8)]))
    return (numbers.from_half if kind == "f16" else numbers.from_bfloat)(np.stack([word & 0xFFFF, word >> 16]))


def _rounded_once(a: Array, b: Array, c: Array) -> Array:
    """For CDNA, of whose dot instructions no model is published."""
    return np.multiply(a, b, dtype=np.float64).sum(0) + c


def _of_floats(add: sums.Sum, left: str, right: str, result: str, a: Array, b: Array, c: Array) -> Array:
    c = numbers.from_bfloat(c) if result == "bf16" else c.astype(np.float32, copy=False)
    total = add(_factors(left, a), _factors(right, b), c)
    return total.view(np.uint32) >> 16 if result == "bf16" else total


def _floats(names: str, signature: str, left: str, right: str, result: str, targets: list[str]) -> None:
    """Each target stands for its generation."""
    for architecture in map(ARCHITECTURES.__getitem__, targets):
        add = architecture.is_rdna and sums.sum_for(architecture, left, right, result)
        function = functools.partial(_of_floats, add or _rounded_once, left, right, result)
        for name in names.split():
            row(f"{name}.{architecture.generation}", signature, function, 4 if "16" in left else 8)


_RDNA = ["gfx1100", "gfx1201"]
for _t, _narrow in [("f16", "f16"), ("bf16", "u16")]:
    _floats(f"v_dot2_f32_{_t}", "f32 <- u32 u32 f32", _t, _t, "f32", ["gfx942", *_RDNA])
    _floats(f"v_dot2c_f32_{_t} v_dot2acc_f32_{_t}", "f32 <- u32 u32 f32@0", _t, _t, "f32", ["gfx942", *_RDNA])
    _floats(f"v_dot2_{_t}_{_t}", f"{_narrow} <- u32 u32 {_narrow}", _t, _t, _t, _RDNA)
for _a in ("fp8", "bf8"):
    for _b in ("fp8", "bf8"):
        _floats(f"v_dot4_f32_{_a}_{_b}", "f32 <- u32 u32 f32", _a, _b, "f32", ["gfx1201"])

for _bits in (4, 8, 16):
    _n, _dot = 32 // _bits, functools.partial(_of_integers, _bits)
    row(f"v_dot{_n}_i32_i{_bits} v_dot{_n}_i32_iu{_bits}", "i32 <- i32 i32 i32", _dot, 2 * _n, "sums")
    row(f"v_dot{_n}c_i32_i{_bits}", "i32 <- i32 i32 i32@0", _dot, 2 * _n)
    row(f"v_dot{_n}_u32_u{_bits}", "u32 <- u32 u32 u32", _dot, 2 * _n, "sums")
