"""Arithmetic that numpy lacks: fused multiply-add, the narrow float formats, division's helpers, bit fields."""

import functools
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from rooflab.emulator.registers import FALSE

Array = np.ndarray
_BYTES = np.arange(256, dtype=np.uint8)
_ONES = np.unpackbits(_BYTES[:, None], axis=1).sum(1, dtype=np.uint32)
_REVERSED = np.packbits(np.unpackbits(_BYTES[:, None], axis=1), axis=1, bitorder="little")[:, 0]


def _two_sum(a: Array, b: Array) -> tuple[Array, Array]:
    total = a + b
    part = total - a
    return total, (a - (total - part)) + (b - part)


def _sum_to_odd(a: Array, b: Array) -> Array:
    """An fp64 sum whose last bit is set if it is inexact, so that rounding it again rounds as if once."""
    total, error = _two_sum(a, b)
    nudge = (error != 0) & np.isfinite(error) & (total.view(np.uint64) & 1 == 0)
    return np.where(nudge, np.nextafter(total, np.copysign(np.inf, error)), total)


def fma(a: Array, b: Array, c: Array, scale: Array | None = None) -> Array:
    """(a·b + c)·2^scale, rounded once to a's type."""
    if a.dtype == np.float64:
        return _fma64(a, b, c, 0 if scale is None else scale)
    product = np.multiply(a, b, dtype=np.float64)
    if scale is not None:
        return np.ldexp(_sum_to_odd(product, c.astype(np.float64)), scale).astype(a.dtype)
    total = product + c
    if a.dtype == np.float16:
        return _sum_to_odd(product, c.astype(np.float64)).astype(np.float16)
    # Rounding twice can go wrong only from an inexact sum that lies halfway between two fp32 values.
    ties = total.view(np.uint64) << 35 == 1 << 63
    if ties.any() and (ties & ((total - product != c) | (total - c != product))).any():
        total = _sum_to_odd(product, c.astype(np.float64))
    return total.astype(np.float32)


def _fma64(a: Array, b: Array, c: Array, scale: Any) -> Array:
    """Dekker's exact product of the mantissas, then Boldo and Melquiond's sum of three."""
    (x, x_exponent), (y, y_exponent) = np.frexp(a), np.frexp(b)
    x_high, y_high = ((split := v * 134217729.0) - (split - v) for v in (x, y))
    high = x * y
    low = (x_high * y_high - high + x_high * (y - y_high) + (x - x_high) * y_high) + (x - x_high) * (y - y_high)
    exponent = x_exponent + y_exponent
    top = np.where(c == 0, exponent, np.maximum(exponent, np.frexp(c)[1]))
    total, error = _two_sum(np.ldexp(high, exponent - top), np.ldexp(c, -top))
    exact = np.ldexp(total + _sum_to_odd(error, np.ldexp(low, exponent - top)), top + scale)
    ordinary = np.isfinite(high) & np.isfinite(c) & (high != 0)
    result = np.where(ordinary, exact, np.ldexp(high + c, scale))
    # A denormal result was rounded twice.
    for at in map(tuple, np.argwhere(ordinary & (result != 0) & (np.abs(result) <= np.finfo(np.float64).tiny))):
        p, q, r, n = (Fraction(np.broadcast_to(each, result.shape)[at].item()) for each in (a, b, c, scale))
        result[at] = (p * q + r) * 2**n
    return result


def flush(x: Array) -> Array:
    """Denormals become zeros of the same sign."""
    return x * (np.abs(x) >= np.finfo(x.dtype).tiny)


def saturate(x: Array, dtype: Any) -> Array:
    """To an integer type: towards zero, clamped to its range, and 0 for NaN."""
    limits = np.iinfo(dtype)
    wide = np.nan_to_num(x.astype(np.float64)) if x.dtype.kind == "f" else x
    return np.clip(wide, limits.min, limits.max).astype(dtype)


def extreme(pick: np.ufunc, zeros: np.ufunc, a: Array, b: Array) -> Array:
    """A minimum or maximum in which -0 is less than +0. `zeros` combines the bits of equal operands."""
    result = pick(a, b)
    if result.all():
        return result
    unsigned = f"u{a.itemsize}"
    return np.where(a == b, zeros(a.view(unsigned), b.view(unsigned)).view(a.dtype), result)


minimum = functools.partial(extreme, np.fmin, np.bitwise_or)
maximum = functools.partial(extreme, np.fmax, np.bitwise_and)


def median(a: Array, b: Array, c: Array) -> Array:
    """With a NaN among them, the least of the others."""
    middle = maximum(minimum(a, b), minimum(maximum(a, b), c))
    return np.where(np.isnan(a) | np.isnan(b) | np.isnan(c), minimum(minimum(a, b), c), middle)


def is_class(x: Array, classes: Array) -> Array:
    """Bits 0 to 9: signalling NaN, quiet NaN, -inf, -normal, -denormal, -0, +0, +denormal, +normal, +inf."""
    size, limits = np.abs(x), np.finfo(x.dtype)
    rank = (size > 0).astype(np.uint32) + (size >= limits.tiny) + np.isinf(x)
    quiet = (x.view(f"u{x.itemsize}") >> (limits.nmant - 1) & 1).astype(np.uint32)
    return classes >> np.where(np.isnan(x), quiet, np.where(np.signbit(x), 5 - rank, 6 + rank)) & 1 != 0


def _biased_exponent(x: Array) -> Array:
    limits = np.finfo(x.dtype)
    return (x.view(f"u{x.itemsize}") >> limits.nmant).astype(np.int32) & (2 * limits.maxexp - 1)


def divide_scale(x: Array, denominator: Array, numerator: Array) -> tuple[Array, Array]:
    """`x` is one of the other two, scaled so that Newton's steps meet no denormal. The mask says where to undo it.

    Cards decide by the exponent fields alone, zeros' included, which is not quite what the ISA guides say.
    """
    if all((size := np.abs(each)).min() > 2.0**-40 and size.max() < 2.0**40 for each in (denominator, numerator)):
        return x, FALSE
    step, far, tiny = (128, 768, 53) if x.dtype == np.float64 else (64, 96, 24)
    below, above = _biased_exponent(denominator), _biased_exponent(numerator)
    is_huge, is_tiny, is_denominator = above - below >= far, below - above >= far, x == denominator
    has_tiny_reciprocal = below >= 2 * np.finfo(x.dtype).maxexp - 3
    # Where the quotient is extreme only one operand is scaled, which must be undone. Elsewhere both are.
    shifts = [
        (is_huge, step * is_denominator),
        (is_tiny & has_tiny_reciprocal, -step * is_denominator),
        (is_tiny, step * ~is_denominator),
        (has_tiny_reciprocal, -step),
        ((below == 0) | (above <= tiny), step),
    ]
    scaled = np.ldexp(x, np.select(*zip(*shifts, strict=True)))
    return np.where((numerator == 0) | (denominator == 0), -np.nan, scaled), is_huge | is_tiny


def divide_fma(a: Array, b: Array, c: Array, undo: Array) -> Array:
    if not undo.any():
        return fma(a, b, c)
    step = 128 if a.dtype == np.float64 else 64
    return fma(a, b, c, np.where(undo, np.where(np.abs(c) >= 2, step, -step), 0))


def divide_fixup(quotient: Array, denominator: Array, numerator: Array) -> Array:
    """The signed quotient, or IEEE's answer for a zero, infinite or NaN operand. A NaN quotient has overflowed."""
    plain = numerator / denominator
    size = np.where(np.isnan(quotient), np.inf, quotient)
    if plain.all() and np.isfinite(plain).all():
        return np.copysign(size, plain)
    special = (numerator == 0) | (denominator == 0) | ~np.isfinite(numerator) | ~np.isfinite(denominator)
    limits = np.finfo(plain.dtype)
    if limits.bits > 16:  # It underflows.
        special |= _biased_exponent(denominator) - _biased_exponent(numerator) >= limits.maxexp + limits.nmant
    return np.where(special, plain, np.copysign(size, plain))


@functools.cache
def _two_over_pi() -> int:
    """Its first 1,201 bits, by Machin's formula."""
    one = 1 << 1400

    def arccot(x: int) -> int:
        return sum((-1) ** k * (one // x ** (2 * k + 1) // (2 * k + 1)) for k in range(320))

    return (one << 1202) // (16 * arccot(5) - 4 * arccot(239))


def trig_preop(x: Array, segment: Array) -> Array:
    """The 53 bits of 2/π that range reduction of `x` needs next."""
    exponent = _biased_exponent(x)
    shift = (segment & 31).astype(np.int32) * 53 + np.maximum(exponent - 1077, 0)
    bits = np.vectorize(lambda n: float((_two_over_pi() << int(n) >> 1148) % (1 << 53)), otypes=[float])(shift)
    return np.ldexp(bits, -53 - shift + 128 * (exponent >= 1968))


def half_towards_zero(x: Array) -> Array:
    nearest = x.astype(np.float16)
    return nearest.view(np.uint16).astype(np.uint32) - (np.abs(nearest) > np.abs(x))


def to_bfloat(x: Array) -> Array:
    bits = x.view(np.uint32)
    return np.where(np.isnan(x), bits >> 16 | 0x40, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16)


def from_bfloat(bits: Array) -> Array:
    return (bits.astype(np.uint32, copy=False) << 16).view(np.float32)


def from_half(bits: Array) -> Array:
    return _halves().take(bits, mode="wrap")


@functools.cache
def _halves() -> Array:
    return np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)


class Narrow(NamedTuple):
    """A float format of 8 bits or fewer. Codes above `largest` are infinity, if it has one, and NaN."""

    bits: int
    mantissa: int
    bias: int
    largest: int
    infinity: bool = False
    unsigned_zero: bool = False  # FNUZ: the code of -0 is the only NaN

    def decode(self, codes: Array) -> Array:
        return _narrow_values(self).take(codes & ((1 << self.bits) - 1))

    def encode(self, x: Array, clamp: Any) -> Array:
        """To nearest even. A value that is too large becomes the largest if `clamp`, else infinity or NaN."""
        size, sign_bit = np.abs(x.astype(np.float64)), 1 << (self.bits - 1)
        exponent = np.where(size == 0, 1 - self.bias, np.maximum(np.frexp(size)[1] - 1, 1 - self.bias))
        code = np.rint(np.ldexp(size, self.mantissa - exponent)) + ((exponent + self.bias - 1) << self.mantissa)
        beyond = np.where((clamp & ~np.isnan(x)) | (self.bits < 8), self.largest, self.largest + 1)
        code = np.where(code <= self.largest, code, np.where(np.isnan(x) & self.infinity, sign_bit - 1, beyond))
        negative = np.signbit(x) & ((code != 0) | (not self.unsigned_zero))
        return code.astype(np.uint32) | negative * np.uint32(sign_bit)


@functools.cache
def _narrow_values(form: Narrow) -> Array:
    code = np.arange(1 << (form.bits - 1))
    exponent, fraction = code >> form.mantissa, code & ((1 << form.mantissa) - 1)
    size = np.ldexp(fraction + ((exponent > 0) << form.mantissa), np.maximum(exponent, 1) - form.bias - form.mantissa)
    size[form.largest + 1 :] = np.nan
    if form.infinity:
        size[form.largest + 1] = np.inf
    values = np.concatenate([size, -size]).astype(np.float32)
    if form.unsigned_zero:
        values[len(code)] = np.nan
    return values


# By Architecture.fp8, then by the name in the mnemonic.
NARROW = {
    "fnuz": {"fp8": Narrow(8, 3, 8, 0x7F, unsigned_zero=True), "bf8": Narrow(8, 2, 16, 0x7F, unsigned_zero=True)},
    "ocp": {
        "fp8": Narrow(8, 3, 7, 0x7E), "bf8": Narrow(8, 2, 15, 0x7B, infinity=True),
        "fp6": Narrow(6, 3, 1, 31), "bf6": Narrow(6, 2, 3, 31), "fp4": Narrow(4, 1, 1, 7),
    },
}  # fmt: skip


def power_of_two(exponent: Array) -> Array:
    """An E8M0 scale, in fp64."""
    return np.where(exponent == 255, np.nan, np.ldexp(1.0, exponent.astype(np.int32) - 127))


def _bytes_of(x: Array) -> Array:
    return np.ascontiguousarray(x)[..., None].view(np.uint8)


def count_ones(x: Array) -> Array:
    return _ONES[_bytes_of(x)].sum(-1, dtype=np.uint32)


def reverse_bits(x: Array) -> Array:
    return np.ascontiguousarray(_REVERSED[_bytes_of(x)[..., ::-1]]).view(x.dtype)[..., 0]


def trailing_zeros(x: Array) -> Array:
    """-1 for zero."""
    return np.frexp((x & (~x + 1)).astype(np.float64))[1] - 1


def leading_zeros(x: Array) -> Array:
    """-1 for zero. Of a signed number, the bits that equal its sign."""
    if x.dtype.kind == "i":
        x = (x ^ (x >> (8 * x.itemsize - 1))).view(f"u{x.itemsize}")
    return trailing_zeros(reverse_bits(x))


def bit_field(x: Array, offset: Array, width: Array) -> Array:
    """Sign-extended if `x` is signed."""
    size = 8 * x.itemsize
    spare = (size - np.minimum(width, size)).astype(x.dtype)
    field = (x >> (offset & (size - 1)).astype(x.dtype)) << spare >> spare
    return field if width.all() else field * (width != 0)


def permute_bytes(high: Array, low: Array, selector: Array) -> Array:
    """Each byte of the selector picks a byte of high:low (0 to 7), a sign (8 to 11), 0x00 (12) or 0xff."""
    if selector.size == 1:
        result = np.zeros((1, 1, 1), np.uint32)
        choices = list(selector.item().to_bytes(4, "little"))
        if all(choice < 8 or choice == 12 for choice in choices):
            moves: dict[tuple[bool, int], int] = {}
            for place, choice in enumerate(choices):
                if choice < 8:
                    move = choice > 3, 8 * (place - choice % 4)
                    moves[move] = moves.get(move, 0) | 0xFF << 8 * place
            for (upper, shift), mask in moves.items():
                word = high if upper else low
                result = result | (word << shift if shift > 0 else word >> -shift if shift else word) & mask
            return result
    pair, word = high.astype(np.uint64) << 32 | low, np.zeros_like(selector)
    for place in range(0, 32, 8):
        choice = selector >> place & 0xFF
        sign = (pair >> (choice * 16 + 15 & 63) & 1) * 255
        byte = np.where(choice < 8, pair >> (choice * 8 & 63) & 255, np.where(choice < 12, sign, 0))
        word = word | np.where(choice > 12, 255, byte) << place
    return word
