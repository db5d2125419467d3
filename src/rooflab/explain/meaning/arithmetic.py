"""The operations of Triton's IR that work element by element, and its matrix product."""

import functools
import math
import operator
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from rooflab.explain.formats import FLOATS, FP8, bits_of, decoded, rounded
from rooflab.explain.meaning.functions import Statement
from rooflab.explain.meaning.ranges import (
    Ranges,
    Undecided,
    any_unknown,
    as_codes,
    chosen,
    floats,
    from_codes,
    hull,
    in_type,
    integers,
    undefined,
    widened,
)  # fmt: skip

# Division and the library's functions are not correctly rounded. This many units in the last place cover them.
_APPROXIMATE_ULPS = 8
# What a matrix product may lose of each fp32 factor.
_PRECISIONS = {"tf32": 2.0**-10, "tf32x3": 2.0**-19, "bf16x3": 2.0**-14, "bf16x6": 2.0**-21}
_RELATIONS = {
    "eq": operator.eq, "ne": operator.ne, "lt": operator.lt, "le": operator.le, "gt": operator.gt, "ge": operator.ge,
}  # fmt: skip
_SIGNED: dict[str, Callable[..., Any]] = {
    "addi": np.add, "subi": np.subtract, "muli": np.multiply, "andi": np.bitwise_and, "ori": np.bitwise_or,
    "xori": np.bitwise_xor, "maxsi": np.maximum, "minsi": np.minimum, "absi": np.abs, "shli": np.left_shift,
    "shrsi": np.right_shift, "remsi": np.fmod, "divsi": lambda a, b: (a - np.fmod(a, b)) // b, "trunci": np.positive,
    "extsi": np.positive, "ptr_to_int": np.positive, "int_to_ptr": np.positive,
}  # fmt: skip
_UNSIGNED: dict[str, Callable[..., Any]] = {
    "divui": np.floor_divide, "remui": np.remainder, "shrui": np.right_shift, "maxui": np.maximum, "minui": np.minimum,
    "extui": np.positive,
}  # fmt: skip
_ROUNDING: dict[str, Callable[..., Any]] = {
    "floor": np.floor, "ceil": np.ceil, "trunc": np.trunc, "rint": np.rint, "nearbyint": np.rint,
    "round": lambda x: np.trunc(x + np.copysign(0.5, x)),
}  # fmt: skip
# These only rise or only fall.
_MONOTONIC: dict[str, Callable[..., Any]] = {
    "exp": np.exp, "exp2": np.exp2, "exp10": lambda x: 10.0**x, "expm1": np.expm1, "log": np.log, "log2": np.log2,
    "log10": np.log10, "log1p": np.log1p, "sqrt": np.sqrt, "rsqrt": lambda x: 1 / np.sqrt(x), "cbrt": np.cbrt,
    "tanh": np.tanh, "sinh": np.sinh, "asin": np.arcsin, "acos": np.arccos, "atan": np.arctan, "asinh": np.arcsinh,
    "acosh": np.arccosh, "atanh": np.arctanh, "erf": np.vectorize(math.erf, "d"), "erfc": np.vectorize(math.erfc, "d"),
}  # fmt: skip
_CLASSES = {"isnan": np.isnan, "isinf": np.isinf, "isfinite": np.isfinite}
_ALIASES = {"precise_sqrt": "sqrt", "precise_divf": "divf", "fdivide": "divf", "divide": "divf", "fabs": "absf"}


def _name(statement: Statement) -> str:
    """A library's function has the name of the operation that does the same."""
    name = statement.name.partition(".")[2]
    if name == "extern_elementwise":
        name = re.sub(
            r"^__ocml_|_f(16|32|64)$|^__triton_hip_(fast_(?=.*f$))?|(?<=[a-z])f$",
            "",
            statement.attribute("symbol") or "",
        )
        name = "erf" if name == "er" else name
    return _ALIASES.get(name, name)


def constant(statement: Statement) -> Ranges:
    word, kind = re.findall(r"constant (?:dense<)?([^\s>]+)", statement.text)[0], statement.kind
    if kind not in FLOATS:
        number = {"true": 1, "false": 0}[word] if word.isalpha() else int(word)
        return integers(np.full(statement.shape, number % 2**64, np.uint64), kind)
    value = decoded(np.array(int(word, 16), np.uint64), kind) if "x" in word else rounded(np.array(float(word)), kind)
    return Ranges(full := np.full(statement.shape, value), full, kind)


def _on_integers(name: str, kind: str, operands: list[Ranges]) -> Ranges:
    unknown, (first, *rest) = any_unknown(operands), operands
    if name == "mulhiui":
        product = first.unsigned.astype(object) * rest[0].unsigned.astype(object)
        return integers(np.asarray(product >> bits_of(kind), np.uint64), kind, unknown)
    if name.startswith(("div", "rem")):
        unknown = unknown | (rest[0].low == 0)
    elif name.startswith("sh"):
        unknown = unknown | (rest[0].unsigned >= bits_of(kind))
    elif name in ("andi", "ori") and kind == "i1":  # One side may settle it.
        for each in operands:
            unknown = unknown & ~((each.low == (name == "ori")) & ~each.unknown)
    if name in _UNSIGNED:
        return integers(_UNSIGNED[name](*(each.unsigned for each in operands)), kind, unknown)
    signed = (-each.low if each.kind == "i1" and name == "extsi" else each.low for each in operands)
    return integers(_SIGNED[name](*signed), kind, unknown)


def _compare(relation: str, a: Ranges, b: Ranges) -> Ranges:
    unknown = any_unknown((a, b))
    if not a.is_float:
        sides = (a.unsigned, b.unsigned) if relation[0] == "u" else (a.low, b.low)
        return integers(_RELATIONS[relation[-2:]](*sides), "i1", unknown)
    has_nan = np.isnan(a.low) | np.isnan(b.low)
    if relation in ("ord", "uno"):
        return integers(has_nan == (relation == "uno"), "i1", unknown)
    holds = _RELATIONS[relation[1:]]
    result = holds(a.low, b.high)
    doubt = result != holds(a.high, b.low)
    if relation[1:] in ("eq", "ne"):
        doubt = (a.low <= b.high) & (b.low <= a.high) & ((a.low != a.high) | (b.low != b.high))
    return integers(np.where(has_nan, relation[0] == "u", result), "i1", unknown | doubt & ~has_nan)


def _corners(function: Callable[..., Any], a: Ranges, b: Ranges) -> tuple[Any, Any, Any]:
    """The least and the greatest at the ends of two ranges, and where only some of those are NaN."""
    values = [function(x, y) for x in a[:2] for y in b[:2]]
    low, high = functools.reduce(np.minimum, values), functools.reduce(np.maximum, values)
    return low, high, np.isnan(low) & ~np.isnan(functools.reduce(np.fmin, values))


def _approximate(low: Any, high: Any, kind: str, unknown: Any, times: Any = 1, plus: Any = 0) -> Ranges:
    exact, eps = floats(low, high, kind, unknown), _APPROXIMATE_ULPS * FLOATS["f64" if kind == "f64" else "f32"].eps
    return in_type(*widened(exact, eps * (exact.size * times + plus))[:2], kind)


def _function(name: str, x: Ranges, kind: str) -> Ranges:
    if name in ("sin", "cos"):
        middle, reach = getattr(np, name)((x.low + x.high) / 2), np.nan_to_num((x.high - x.low) / 2)
        return _approximate(middle - reach, middle + reach, kind, x.unknown, plus=1 + x.size)
    ends = [(_ROUNDING | _MONOTONIC)[name](each) for each in x[:2]]
    low, high, unknown = np.minimum(*ends), np.maximum(*ends), x.unknown | (np.isnan(ends[0]) != np.isnan(ends[1]))
    if name in _ROUNDING:
        return floats(low, high, kind, unknown)
    if name.startswith(("log", "rsqrt", "sqrt")):  # The hardware's instructions flush a denormal operand.
        unknown = unknown | ((x.size < FLOATS[kind].tiny) & (x.size > 0))
    is_exponential = name.startswith(("exp", "sinh"))
    return _approximate(low, high, kind, unknown, 1 + x.size * is_exponential, name.startswith(("log", "tanh", "erf")))


def _on_two_floats(name: str, kind: str, a: Ranges, b: Ranges) -> Ranges:
    unknown = any_unknown((a, b))
    if name in ("addf", "subf"):
        low, high = (a.low + b.low, a.high + b.high) if name == "addf" else (a.low - b.high, a.high - b.low)
        result = in_type(low, high, kind, unknown, may_stay_wide=kind != "f32")
    elif name == "mulf":
        low, high, doubt = _corners(np.multiply, a, b)
        overflows = np.isinf(rounded(low, kind)) & np.isfinite(low)  # Inside an FMA it would not.
        result = in_type(low, high, kind, unknown | doubt | overflows)
    elif name in ("divf", "pow"):
        low, high, doubt = _corners(np.divide if name == "divf" else np.power, a, b)
        edge = b if name == "divf" else a
        # A division may multiply by a reciprocal, which flushes or overflows at the ends of the type's range.
        tiny = FLOATS["f32" if kind != "f64" else kind].tiny
        doubt = doubt | ((edge.low <= tiny) & (edge.high >= -tiny) & ~np.isnan(low)) | (edge.size > 1 / tiny)
        return _approximate(low, high, kind, unknown | doubt, 1 if name == "divf" else 4)
    elif name == "remf":
        doubt = (a.low != a.high) | (b.low != b.high) | (np.abs(a.low) > 2**10 * np.abs(b.low))
        return _approximate(exact := np.fmod(a.low, b.low), exact, kind, doubt | (exact == 0), plus=a.size)
    else:
        pick = {"maxnumf": np.fmax, "minnumf": np.fmin, "maximumf": np.maximum, "minimumf": np.minimum}[name]
        low, high = pick(a.low, b.low), pick(a.high, b.high)
        is_either_zero = (low == 0) & (high == 0) & (a.low == b.low)  # Of 0 and -0, it may pick either.
        return floats(np.where(is_either_zero, -0.0, low), np.where(is_either_zero, 0.0, high), kind, unknown)
    # There is no wider type here in which to hold an unrounded fp64.
    return widened(result, FLOATS[kind].eps * result.size) if kind == "f64" else result


def _convert(name: str, statement: Statement, x: Ranges) -> Ranges:
    kind = statement.kind
    if name == "bitcast":
        if kind.startswith("*") or kind == x.kind:
            return x._replace(kind=kind)
        low, high = as_codes(x)
        result, doubt = from_codes(low, high, kind), (low != high) | np.isnan(x.low)  # A NaN's bits are not kept.
        return chosen(integers(doubt, "i1"), undefined(kind, ()), result)
    if name in ("fptosi", "fptoui"):
        low, bits = np.trunc(x.low), bits_of(kind)
        least, end = (-(2.0 ** (bits - 1)), 2.0 ** (bits - 1)) if name == "fptosi" else (0, 2.0 ** min(bits, 63))
        is_sure = (low == np.trunc(x.high)) & (least <= low) & (low < end)
        return integers(np.where(is_sure, low, 0), kind, ~is_sure)
    if not x.is_float:
        exact = (x.unsigned if name == "uitofp" else -x.low if x.kind == "i1" else x.low).astype(np.float64)
        x = widened(floats(exact, exact, "f64", x.unknown), np.abs(exact) * 2.0**-52 * (np.abs(exact) > 2.0**53))
    if "rtz" in statement.text:
        low, high = (rounded(each, kind, towards_zero=True) for each in x[:2])
        return in_type(low, high, kind, np.isinf(low) & np.isfinite(x.low))
    if bits_of(kind) < 32 and bits_of(x.kind) > 16:  # It may be rounded twice.
        x = hull(x, in_type(x.low, x.high, "f16" if kind in FP8 else "f32")._replace(kind=x.kind))
    if bits_of(kind) > bits_of(x.kind):  # Its operand's denormals may be flushed.
        x = in_type(x.low, x.high, x.kind, np.isinf(x.low) & (x.kind in FP8)) if x.kind != "f16" else x
    return in_type(x.low, x.high, kind)


def dot(statement: Statement, a: Ranges, b: Ranges, c: Ranges) -> Ranges:
    """Its sum may be taken in any order, and cut towards zero at each step."""
    if not c.is_float:
        unknown = a.unknown.any(-1)[..., None] | b.unknown.any(-2)[..., None, :] | c.unknown
        return integers(a.low @ b.low + c.low, c.kind, unknown)
    lost = _PRECISIONS.get(statement.attribute("inputPrecision") or "", 0) * (a.kind == "f32")
    parts = []
    for each in (a, b):
        middle, reach = (
            np.nan_to_num(end / 2, nan=0, posinf=0, neginf=0) for end in (each.low + each.high, each.high - each.low)
        )
        flushed = each.size * (each.size < FLOATS[each.kind].tiny)
        parts.append((middle, reach + lost * each.size + flushed, ~np.isfinite(each.low)))
    (x, x_reach, x_bad), (y, y_reach, y_bad) = parts
    terms = (np.abs(x) + x_reach) @ (np.abs(y) + y_reach)
    reach = terms - np.abs(x) @ np.abs(y) + 2 * x.shape[-1] * FLOATS[c.kind].eps * (terms + c.size)
    unknown = x_bad.any(-1)[..., None] | y_bad.any(-2)[..., None, :] | c.unknown
    return in_type((product := x @ y) + c.low - reach, product + c.high + reach, c.kind, unknown)


def elementwise(statement: Statement, operands: list[Ranges]) -> Ranges:
    name, kind, (first, *rest) = _name(statement), statement.kind, operands
    if name in _SIGNED or name in _UNSIGNED or name == "mulhiui":
        return _on_integers(name, kind, operands)
    if name in ("cmpi", "cmpf"):
        return _compare(statement.text.split()[1].rstrip(","), *operands)
    if name == "select":
        return chosen(*operands)
    if name in ("bitcast", "fptosi", "fptoui", "sitofp", "uitofp", "extf", "truncf", "fp_to_fp"):
        return _convert(name, statement, first)
    if name in ("addf", "subf", "mulf", "divf", "remf", "pow", "maxnumf", "minnumf", "maximumf", "minimumf"):
        return _on_two_floats(name, kind, *operands)
    if name in _MONOTONIC or name in _ROUNDING or name in ("sin", "cos"):
        return _function(name, first, kind)
    if name in _CLASSES:
        return integers(_CLASSES[name](first.low), kind, first.unknown)
    if name == "negf":
        return Ranges(-first.high, -first.low, kind)
    if name == "absf":
        ends, has_zero = (np.abs(first.low), np.abs(first.high)), (first.low < 0) & (first.high > 0)
        return floats(np.where(has_zero, 0, np.minimum(*ends)), np.maximum(*ends), kind, first.unknown)
    if name == "fma":
        return _on_two_floats("addf", kind, _on_two_floats("mulf", kind, first, rest[0]), rest[1])
    if name == "clampf":
        result = _on_two_floats("minnumf", kind, _on_two_floats("maxnumf", kind, first, rest[0]), rest[1])
        return floats(*result[:2], kind, np.isnan(first.low + rest[0].low + rest[1].low) | (rest[0].high > rest[1].low))
    raise Undecided(f"rooflab cannot evaluate `{statement.attribute('symbol') or statement.name}`")
