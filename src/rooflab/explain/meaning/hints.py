"""Checks what a kernel promises the compiler. A false promise lets it make wrong code, through no fault of its own."""

import numpy as np

from rooflab.explain.formats import size_in_bytes
from rooflab.explain.meaning.functions import Statement
from rooflab.explain.meaning.ranges import Ranges


def _runs(values: np.ndarray, axis: int, length: int, step: int) -> bool:
    """Whether each aligned group of `length` elements along the axis goes up by `step`."""
    rows = np.moveaxis(values, axis, -1)
    groups = rows.reshape(*rows.shape[:-1], -1, min(length, rows.shape[-1]))
    return bool((np.diff(groups) == step).all())


def broken_hint(statement: Statement, values: list[Ranges]) -> str | None:
    """The call whose promise these values break. They are the statement's results, or an assumption's condition."""
    if statement.name == "llvm.intr.assume":
        return None if values[0].low.all() else "tl.assume"
    if " = dense<" not in statement.text or not values or values[0].is_float:
        return None
    numbers, kind = np.atleast_1d(values[0].low), values[0].kind
    step = size_in_bytes(kind[1:]) if kind.startswith("*") else 1
    for name, call, difference in (
        ("tt.contiguity", "tl.max_contiguous", step),
        ("tt.constancy", "tl.max_constancy", 0),
    ):
        if not all(_runs(numbers, *each, difference) for each in _by_axis(statement, name, numbers.ndim)):
            return call
    for axis, divisor in _by_axis(statement, "tt.divisibility", numbers.ndim):
        length = 1  # The promise is about the first element of each run of consecutive ones.
        while length < numbers.shape[axis] and _runs(numbers, axis, 2 * length, step):
            length *= 2
        if (np.moveaxis(numbers, axis, 0)[::length] % divisor).any():
            return "tl.multiple_of"
    return None


def _by_axis(statement: Statement, name: str, axes: int) -> list[tuple[int, int]]:
    """The IR writes one number where all axes have the same."""
    numbers = statement.numbers(name)
    return [(axis, each) for axis, each in enumerate(numbers * axes if len(numbers) == 1 else numbers) if each > 1]
