"""Sums of products as AMD's matrix and dot instructions compute them, to the last bit.

AMD does not specify these. The descriptions are those of Xie et al., "Bit-Accurate Modeling of GPU Matrix
Multiply-Accumulate Units" for CDNA, and of rocjitsu, AMD's simulator, for RDNA. Both were fitted to cards' results.

A card cuts each term to a multiple of a power of two, here called a grid, and adds the integers. Here the terms are
fp64, in which every such step is exact and infinities behave as they should. K is the first axis of the factors.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from rooflab.emulator.instructions import numbers
from rooflab.emulator.instructions.numbers import Array
from rooflab.hardware import Architecture

Sum = Callable[[Array, Array, Array], Array]
"""From the factors and the accumulator C, which broadcast together, to C plus the sum of their products."""

_LEAST_NORMAL = {"f16": 2.0**-14, "bf16": 2.0**-126, "xf32": 2.0**-126, "f32": 2.0**-126}
# A grid for terms that are all zero, and a bound that keeps an infinite term's grid finite.
_FINEST, _COARSEST = 2.0**-700, 2.0**300
_INVALID = 0xFFC00000
_FROM_NAN_FACTOR = {"f32": 0xFFC00A3D, "f16": 0xFFC7A000, "bf16": 0xFFFD0000}  # RDNA's, widened to fp32


class Formats(NamedTuple):
    """The kinds of A, of B and of the result, as mnemonics spell them. `fp8` is the architecture's family of those."""

    a: str
    b: str
    result: str
    fp8: str | None

    @property
    def has_bytes(self) -> bool:
        return self.a in ("fp8", "bf8")

    def least_normal(self, kind: str) -> float:
        return _LEAST_NORMAL.get(kind) or 2.0 ** (1 - numbers.NARROW[self.fp8 or ""][kind].bias)


def is_modelled(architecture: Architecture) -> bool:
    """RDNA3.5 is taken to add as RDNA3 does. No model of CDNA4 is published."""
    return architecture.family in ("CDNA2", "CDNA3", "RDNA3", "RDNA3.5", "RDNA4")


def sum_for(architecture: Architecture, a: str, b: str, result: str, tree: int = 4) -> Sum | None:
    """None where no model is published, and for integers. CDNA2 adds `tree` products before each addition to C."""
    formats, family = Formats(a, b, result, architecture.fp8), architecture.family
    if result == "i32" or not is_modelled(architecture):
        return None
    if a in ("f32", "f64"):
        return _chain
    if family == "CDNA2":
        return functools.partial(_cdna2, tree)
    return functools.partial({"CDNA3": _cdna3, "RDNA4": _rdna4}.get(family, _rdna3), formats)


def _binade(x: Array) -> Array:
    """The largest power of two that is no greater than the magnitude, or 0."""
    return np.minimum((x.view(np.uint64) & 0x7FF << 52).view(np.float64), _COARSEST)


def _cut(rounding: np.ufunc, x: Array, grid: Array) -> Array:
    units = x / grid
    rounding(units, out=units)
    units *= grid
    return units


def _products(formats: Formats, a: Array, b: Array, group: int) -> tuple[Array, Array]:
    """The products as [group, place in the group, ...], and each group's grid.

    That is 24 bits below the largest sum of two factors' exponents. A denormal has the exponent of the least normal.
    """
    a, b = (x.astype(np.float64, order="C").reshape(-1, min(group, len(x)), *x.shape[1:]) for x in (a, b))
    left, right = (
        np.maximum(_binade(x), formats.least_normal(kind)) * (x != 0) for x, kind in [(a, formats.a), (b, formats.b)]
    )
    return a * b, (left * 2.0**-24 * right).max(1, keepdims=True, initial=_FINEST)


def _group_sums(rounding: np.ufunc, products: Array, grids: Array) -> tuple[Array, Array]:
    """Each group's sum of products that are cut to its grid, and that grid."""
    units = products / grids
    return rounding(units, out=units).sum(1) * grids[:, 0], grids[:, 0]


def _in_steps(x: Array, groups: int) -> Array:
    return x.reshape(-1, groups, *x.shape[1:])


def _nan(bits: int) -> np.float32:
    return np.uint32(bits).view(np.float32)


def _chain(a: Array, b: Array, c: Array) -> Array:
    """fp32 and fp64: one fused multiply-add after another."""
    for left, right in zip(a, b, strict=True):
        c = numbers.fma(left, right, c)
    return c


def _cdna2(tree: int, a: Array, b: Array, c: Array) -> Array:
    """Products are added in pairs, then pairs of pairs, then to C. Each operation is in fp32 and flushes denormals."""
    flush = numbers.flush
    terms, c = flush((a + 0) * (b + 0)), flush(c) + 0  # An input's zero is positive.
    for _ in range(tree // 2):
        terms = flush(terms[::2] + terms[1::2])
    for term in terms:
        c = flush(c + term)
    return c


def _cdna3(formats: Formats, a: Array, b: Array, c: Array) -> Array:
    """Steps of 8 products (xf32: 4), cut towards zero. A step of fp8 has 8 from even places and 8 from odd ones."""
    if formats.has_bytes:
        order = np.arange(len(a)).reshape(-1, 8, 2).swapaxes(1, 2).ravel()
        a, b = a[order], b[order]
    products, grids = _products(formats, a, b, 4 if formats.a == "xf32" else 8)
    if grids.max() >= 2.0**103:
        products = np.where(np.abs(products) >= 2.0**128, products * np.inf, products)
    sums, grids = _group_sums(np.trunc, products, grids)
    if formats.has_bytes:
        grids = _in_steps(grids, 2).max(1)
        sums = _cut(np.floor, _in_steps(sums, 2), grids[:, None]).sum(1)
    for total, own in zip(sums, grids, strict=True):
        c = c.astype(np.float64)
        size = np.maximum(_binade(c), 2.0**-126)
        grid = np.maximum(own, size * 2.0**-24)
        if formats.has_bytes:
            c = c * (size >= grid / 2)
        total = _cut(np.floor, total, grid * 2.0**-8) + _cut(np.floor, c, grid) + 0.0
        c = _cut(np.floor, total, np.maximum(_binade(total), 2.0**-126) * 2.0**-31).astype(np.float32)
    return np.where(np.isnan(c), _nan(_INVALID), c)


def _rdna3(formats: Formats, a: Array, b: Array, c: Array) -> Array:
    """Steps of two products and C, cut towards zero. fp32 and bf16 denormals are flushed.

    A product whose sign is not C's is added in one's complement, so it is one unit too large, even if it is zero.
    """
    if formats.a == "bf16":
        a, b = numbers.flush(a), numbers.flush(b)
    products, grids = _products(formats, a, b, 2)
    signs = np.copysign(0.5, products).sum(1)
    least = 2.0**-14 if formats.result == "f16" else 0.0
    total = start = numbers.flush(c)
    steps = []
    for pair, own, sign in zip(products, grids[:, 0], signs, strict=True):
        c = total.astype(np.float64)
        grid = np.maximum(own, np.maximum(_binade(c), least) * 2.0**-26)
        units = np.trunc(pair / grid).sum(0) + np.trunc(c / grid) + sign - np.copysign(1.0, c)
        total = units * grid
        # It is rounded to 24 bits before it is flushed.
        total = _rounded(formats, total * (np.abs(total) >= 2.0**-126 - 2.0**-151))
        steps.append(total)
    return _with_rdna_nans(formats, a, b, start, steps)


def _rdna4(formats: Formats, a: Array, b: Array, c: Array) -> Array:
    """Steps of two groups, each of two products (fp8: four) that are rounded down to a grid of their own.

    The groups' sums and C are then rounded down to a common grid. A dot instruction has one group.
    """
    sums, grids = _group_sums(np.floor, *_products(formats, a, b, 4 if formats.has_bytes else 2))
    groups, least, steps = min(2, len(sums)), formats.least_normal(formats.result), [c]
    for parts, own in zip(_in_steps(sums, groups), _in_steps(grids, groups).max(1), strict=True):
        wide = steps[-1].astype(np.float64)
        grid = np.maximum(own, np.maximum(_binade(wide), least) * 2.0**-26)
        # A C that is less than one unit is dropped even if it is negative, except among the denormals.
        kept = np.floor(wide / grid) * ((np.abs(wide) >= grid) | (grid <= least))
        steps.append(_rounded(formats, (np.floor(parts / grid).sum(0) + kept) * grid))
    return _with_rdna_nans(formats, a, b, c, steps[1:])


def _rounded(formats: Formats, total: Array) -> Array:
    """A step's result, as fp32. Zero is positive. bf16 is fp32 with its last 16 bits dropped."""
    if formats.result == "f16":
        return total.astype(np.float16).astype(np.float32) + 0
    rounded = total.astype(np.float32) + 0
    return (rounded.view(np.uint32) & 0xFFFF0000).view(np.float32) if formats.result == "bf16" else rounded


def _with_rdna_nans(formats: Formats, a: Array, b: Array, c: Array, steps: list[Array]) -> Array:
    """The last step's result, with the card's NaNs: that of a factor, else of invalid products, else C's own."""
    if not np.isnan(steps[-1]).any():
        return steps[-1]
    of_factor = _nan(_FROM_NAN_FACTOR[formats.result])
    invalid = of_factor if formats.has_bytes else _nan(_INVALID)
    for left, right, result in zip(np.split(a, len(steps)), np.split(b, len(steps)), steps, strict=True):
        nan = np.where(np.isnan(c), c + 0, invalid)
        nan = np.where(np.isnan(np.multiply(left, right, dtype=np.float64).sum(0)), invalid, nan)
        nan = np.where(np.isnan(left).any(0) | np.isnan(right).any(0), of_factor, nan)
        c = np.where(np.isnan(result), nan, result)
    return c
