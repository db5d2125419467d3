"""A tensor whose elements are each known to lie in a range."""

import functools
import operator
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from rooflab.explain.formats import FLOATS, FP8, bits_of, decoded, encoded, rounded


class Undecided(Exception):
    """The source does not settle what the launch does, or uses what cannot be evaluated. The argument says why."""


class OrderDependent(Undecided):
    """The function of a reduction or a scan gives another result when its calls are grouped in another way."""


class Ranges(NamedTuple):
    """Floats are in fp64, and integers and pointers in int64, with their sign.

    A float may be anything, NaN too, if its range is infinite, and is NaN if both ends are. An integer may be anything
    if its ends differ.
    """

    low: np.ndarray
    high: np.ndarray
    kind: str

    @property
    def is_float(self) -> bool:
        return self.kind in FLOATS

    @property
    def unknown(self) -> Any:
        return (self.low == -np.inf) & (self.high == np.inf) if self.is_float else self.low != self.high

    @property
    def size(self) -> np.ndarray:
        """The largest magnitude, and 0 for what is not finite."""
        return np.nan_to_num(np.maximum(np.abs(self.low), np.abs(self.high)), nan=0, posinf=0)

    @property
    def unsigned(self) -> np.ndarray:
        return self.low.astype(np.uint64) & np.uint64(2 ** bits_of(self.kind) - 1)

    def moved(self, move: Callable[[np.ndarray], Any]) -> "Ranges":
        low = np.asarray(move(self.low))
        return Ranges(low, low if self.high is self.low else np.asarray(move(self.high)), self.kind)

    def certain(self, use: str, where: Any = True) -> np.ndarray:
        if self.high is not self.low and (self.unknown & where).any():
            raise Undecided(f"{use} depends on rounding, on the order of atomics, or on an undefined value")
        return self.low


def any_unknown(operands: Iterable[Ranges]) -> Any:
    return functools.reduce(operator.or_, (each.unknown for each in operands if each.high is not each.low), False)


def integers(values: Any, kind: str, unknown: Any = False) -> Ranges:
    """Wrapped to the type's width. A truth value is 0 or 1."""
    values, unused = np.asarray(values).astype(np.int64), 64 - bits_of(kind)
    low = np.asarray(values & 1 if kind == "i1" else values << unused >> unused)
    if not np.any(unknown):
        return Ranges(low, low, kind)
    return Ranges(np.where(unknown, 0, low), np.where(unknown, 1, low), kind)


def floats(low: Any, high: Any, kind: str, unknown: Any = False) -> Ranges:
    """A range with one end that is not finite becomes unknown."""
    is_regular = np.isfinite(low) & np.isfinite(high)
    if np.all(is_regular) and not np.any(unknown):
        return Ranges(np.asarray(low), np.asarray(high), kind)
    unknown = unknown | ~(is_regular | (low == high) | (np.isnan(low) & np.isnan(high)))
    return Ranges(np.where(unknown, -np.inf, low), np.where(unknown, np.inf, high), kind)


def undefined(kind: str, shape: tuple[int, ...]) -> Ranges:
    zeros = np.zeros(shape)
    return floats(zeros, zeros, kind, True) if kind in FLOATS else integers(zeros, kind, True)


def widened(value: Ranges, by: Any) -> Ranges:
    return floats(value.low - by, value.high + by, value.kind)


def in_type(low: Any, high: Any, kind: str, unknown: Any = False, may_stay_wide: bool = True) -> Ranges:
    """The result of an operation: rounded to its type, with denormals flushed or not.

    A compiler may also skip the rounding, as when it fuses a product into an FMA.
    """
    form, least, most = FLOATS[kind], rounded(low, kind), rounded(high, kind)
    if kind in FP8:  # Targets differ in what they make of a number beyond the range.
        unknown = unknown | ~np.isfinite(least) | ~np.isfinite(most)
    if may_stay_wide:
        overflows = np.isinf(least) & (least == most)
        least, most = np.where(overflows | (least <= low), least, low), np.where(overflows | (most >= high), most, high)
    if kind != "f16":
        least, most = (
            np.where((least > 0) & (least < form.tiny), 0, least),
            np.where((most < 0) & (most > -form.tiny), 0, most),
        )
    return floats(least, most, kind, unknown)


def hull(first: Ranges, second: Ranges) -> Ranges:
    """Either of two values."""
    if not first.is_float:
        return integers(first.low, first.kind, any_unknown((first, second)) | (first.low != second.low))
    differs = np.isnan(first.low) != np.isnan(second.low)
    return floats(np.minimum(first.low, second.low), np.maximum(first.high, second.high), first.kind, differs)


def are_apart(first: Ranges, second: Ranges) -> bool:
    """Whether some element has no value that both allow."""
    return bool((((first.low > second.high) | (second.low > first.high)) & ~first.unknown & ~second.unknown).any())


def chosen(condition: Ranges, yes: Ranges, no: Ranges) -> Ranges:
    ends = [np.where(condition.low != 0, ours, theirs) for ours, theirs in zip(yes[:2], no[:2], strict=True)]
    if np.any(doubt := any_unknown([condition])):
        ends = [np.where(doubt, either, each) for either, each in zip(hull(yes, no)[:2], ends, strict=True)]
    return Ranges(ends[0], ends[1], yes.kind)


def as_codes(value: Ranges) -> tuple[np.ndarray, np.ndarray]:
    """The bits of each end, as a store rounds them. Those of an unknown value are all zero, and all one."""
    low, high, unknown = encoded(value.low, value.kind), encoded(value.high, value.kind), value.unknown
    return np.where(unknown, 0, low).astype(low.dtype), np.where(unknown, ~np.zeros_like(high), high)


def from_codes(low: np.ndarray, high: np.ndarray, kind: str) -> Ranges:
    least, differs = decoded(low, kind), low != high
    if kind not in FLOATS:
        return integers(least, kind, differs)
    most = decoded(high, kind)
    return floats(least, most, kind, differs & (~(least <= most) | (high == ~np.zeros_like(high)) & (low == 0)))
