"""The types of elements in memory, by their names in Triton's IR: `f32`, `bf16`, `f8E4M3FN`, `i8`, and `*f32`."""

import math
import re
from typing import NamedTuple

import numpy as np

from rooflab.emulator.instructions.numbers import NARROW, from_bfloat

FP8 = {
    "f8E4M3FN": NARROW["ocp"]["fp8"], "f8E5M2": NARROW["ocp"]["bf8"],
    "f8E4M3FNUZ": NARROW["fnuz"]["fp8"], "f8E5M2FNUZ": NARROW["fnuz"]["bf8"],
}  # fmt: skip


class FloatFormat(NamedTuple):
    mantissa: int
    least_exponent: int
    largest: float

    @property
    def eps(self) -> float:
        return 2.0**-self.mantissa

    @property
    def tiny(self) -> float:
        """The smallest normal number."""
        return 2.0**self.least_exponent


FLOATS = {
    "f64": FloatFormat(52, -1022, float(np.finfo(np.float64).max)),
    "f32": FloatFormat(23, -126, float(np.finfo(np.float32).max)),
    "f16": FloatFormat(10, -14, 65504.0),
    "bf16": FloatFormat(7, -126, (2 - 2.0**-7) * 2.0**127),
    **{
        name: FloatFormat(form.mantissa, 1 - form.bias, float(form.decode(np.array(form.largest))))
        for name, form in FP8.items()
    },
}


def bits_of(kind: str) -> int:
    return 64 if kind.startswith("*") else int(re.findall(r"\d+", kind)[0])


def size_in_bytes(kind: str) -> int:
    return -(-bits_of(kind) // 8)


def decoded(codes: np.ndarray, kind: str) -> np.ndarray:
    """Unsigned integers of the type's size, as fp64 or as int64. Only a name that starts with `u` is unsigned."""
    size = size_in_bytes(kind)
    codes = np.asarray(codes).astype(f"u{size}")
    if kind not in FLOATS:
        return codes.view(f"{'u' if kind[0] == 'u' else 'i'}{size}").astype(np.int64)
    if kind in FP8:
        return FP8[kind].decode(codes).astype(np.float64)
    with np.errstate(invalid="ignore"):
        return (from_bfloat(codes.astype(np.uint32)) if kind == "bf16" else codes.view(f"f{size}")).astype(np.float64)


def rounded(values: np.ndarray, kind: str, towards_zero: bool = False) -> np.ndarray:
    """To the nearest number of a float type, and to infinity beyond its largest."""
    if kind == "f64":
        return values
    if kind in ("f32", "f16") and not towards_zero:
        return np.asarray(values).astype(f"f{size_in_bytes(kind)}").astype(np.float64)
    form = FLOATS[kind]
    step = np.ldexp(1.0, np.maximum(np.frexp(values)[1] - 1, form.least_exponent) - form.mantissa)
    result = (np.trunc if towards_zero else np.rint)(values / step) * step
    return np.where(np.abs(result) > form.largest, np.copysign(np.inf, values), result)


def encoded(values: np.ndarray, kind: str) -> np.ndarray:
    """The inverse of `decoded`. Floats are rounded to nearest."""
    size, values = size_in_bytes(kind), np.asarray(values)
    if kind not in FLOATS:
        return values.astype(f"u{size}")
    if kind in FP8:
        return FP8[kind].encode(values, np.False_).astype(np.uint8)
    if kind == "bf16":
        return np.asarray(np.asarray(rounded(values, kind)).astype(np.float32).view(np.uint32) >> 16).astype(np.uint16)
    return values.astype(f"f{size}").view(f"u{size}")


def elements_of(data: np.ndarray, kind: str) -> np.ndarray:
    """Bytes as the values of their whole elements."""
    size = size_in_bytes(kind)
    return decoded(data[: len(data) // size * size].view(f"u{size}"), kind)


def in_words(value: float, digits: int = 7) -> str:
    if isinstance(value, int | np.integer):
        return str(value)
    return "NaN" if math.isnan(value) else f"{value:.{digits}g}"
