"""Instructions made for video and graphics, which compute code reaches through builtins or inline assembly."""

import functools

import numpy as np

from rooflab.emulator.instructions.numbers import Array, saturate
from rooflab.emulator.instructions.table import row


def _differences(bits: int, a: Array, b: Array, c: Array, shift: int = 0, skips_zeros: bool = False) -> Array:
    """The sum of the fields' absolute differences, added to `c`. It may leave out the fields in which `b` is 0."""
    for low in range(0, 32, bits):
        x, y = (word >> low & (1 << bits) - 1 for word in (a, b))
        c = c + ((np.maximum(x, y) - np.minimum(x, y)) * (y != 0 if skips_zeros else True) << shift)
    return c


def _normalised(dtype: np.dtype, *values: Array) -> Array:
    """From -1 or 0 to 1, as 16-bit integers of which the largest stands for 1, side by side."""
    scaled = (np.rint(np.clip(x.astype(np.float64), -1, 1) * np.iinfo(dtype).max) for x in values)
    halves = [saturate(x, dtype).view(np.uint16).astype(np.uint32) << 16 * n for n, x in enumerate(scaled)]
    return functools.reduce(np.bitwise_or, halves)


def _insert_byte(x: Array, place: Array, word: Array) -> Array:
    """Unlike the other conversions to integers, it rounds to nearest."""
    shift = 8 * (place & 3)
    return word & ~(0xFF << shift) | saturate(np.rint(x), np.uint8).astype(np.uint32) << shift


def _lighting(a: Array, b: Array, guard: Array) -> Array:
    least = np.finfo(np.float32).min
    return np.where((b > least) & (guard > 0), np.where((a == 0) | (b == 0), 0, a * b), least)


_THREE = "u32 <- u32 u32 u32"
for _bits in (8, 16, 32):
    row(f"v_sad_u{_bits}", _THREE, functools.partial(_differences, _bits), traits="sums")
row("v_sad_hi_u8", _THREE, functools.partial(_differences, 8, shift=16), traits="sums")
row("v_msad_u8", _THREE, functools.partial(_differences, 8, skips_zeros=True), traits="sums")
row("v_cvt_pk_u8_f32", "u32 <- f32 u32 u32", _insert_byte)
row("v_cvt_off_f32_i4", "f32 <- i32", lambda a: (a << 28 >> 28) / 16)
row("v_mullit_f32", "f32 <- f32 f32 f32", _lighting, 1)
for _s in "iu":
    _convert = functools.partial(_normalised, np.dtype(f"{_s}2"))
    row(f"v_cvt_norm_{_s}16_f16", "u16 <- f16", _convert)
    for _t in ("f16", "f32"):
        row(f"v_cvt_pk_norm_{_s}16_{_t} v_cvt_pknorm_{_s}16_{_t}", f"u32 <- {_t} {_t}", _convert)
