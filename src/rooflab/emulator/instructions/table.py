"""The table that gives each arithmetic instruction its meaning, stated once for all targets that share it."""

from collections.abc import Callable
from typing import Any, NamedTuple


class Row(NamedTuple):
    """`function` maps the inputs' arrays to the output's, or to a tuple of them.

    An operand is a kind, such as `f32`, and takes the next operand of the text. `u32@vcc` is one that the text leaves
    out, and `f32@0` the text's first. `flops` is for one lane. `traits` are words:

    - `saturates`: `clamp` computes it without overflow, then clamps it to its type.
    - `sums`: likewise, but only its last input needs widening for that.
    - `carries`: `clamp` gives the largest or the least value where the second output, its carry or borrow, is set.
    - `keeps`: a 16-bit result leaves the other half alone on gfx9 too, as every one does later.
    - `upward`: a 64-bit result's low word does not depend on the inputs' high words.
    - `compares`: the result changes only where the difference of the first two inputs crosses zero.
    """

    outputs: tuple[str, ...]
    inputs: tuple[str, ...]
    function: Callable[..., Any]
    flops: int
    traits: frozenset[str]


ROWS: dict[str, Row] = {}


def row(names: str, signature: str, function: Callable[..., Any], flops: int = 0, traits: str = "") -> None:
    """Adds `outputs <- inputs` under each name. `x.ocp`, `x.12` and `x.ocp.12` are for one fp8, generation or both."""
    outputs, inputs = (tuple(side.split()) for side in signature.split("<-"))
    ROWS.update(dict.fromkeys(names.split(), Row(outputs, inputs, function, flops, frozenset(traits.split()))))


def same(x: Any) -> Any:
    return x
