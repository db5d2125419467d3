"""Whether two configurations left the same values in a tensor, as far as rounding lets them."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch

from rooflab.frontends.triton.outputs import Output


class Difference(NamedTuple):
    """`wrong` flags each element of the flat tensor that differs by more than rounding."""

    wrong: torch.Tensor
    text: str


def bits(tensor: torch.Tensor) -> torch.Tensor:
    """A flat tensor's bytes, a row for each element."""
    return tensor.view(torch.uint8).view(len(tensor), tensor.element_size())


def _numbers(tensor: torch.Tensor) -> torch.Tensor:
    return (tensor.view(torch.uint8) if "_x2" in str(tensor.dtype) else tensor).double()


def _floats(first: torch.Tensor, other: torch.Tensor, dtype: torch.dtype, allowed: torch.Tensor) -> torch.Tensor:
    """On top of what is `allowed`, each may round its result the other way."""
    kind = torch.finfo(dtype)
    step = kind.eps * torch.maximum(first.abs(), other.abs()).clamp(min=kind.tiny)
    is_finite = first.isfinite() & other.isfinite()
    same = (first == other) | (first.isnan() & other.isnan())
    return ~torch.where(is_finite, (first - other).abs() <= step + allowed, same)


def _rounded_integers(first: torch.Tensor, other: torch.Tensor, output: Output, allowed: torch.Tensor) -> torch.Tensor:
    """A float close to a boundary may round either way. That is one step, and only as often as floats are so close."""
    distance = (first - other).abs()
    is_one_step = distance <= 1 + allowed
    if output.is_packed:
        is_one_step |= torch.frexp(distance).mantissa == 0.5
    expected = float(allowed.clamp(max=1).sum())
    is_rare = int(distance.count_nonzero()) <= 2 + 2 * expected
    return (distance != 0) & ~(is_one_step & is_rare)


def difference(
    name: str,
    first: torch.Tensor,
    other: torch.Tensor,
    output: Output,
    written: torch.Tensor | None = None,
    sensitivity: Callable[[], torch.Tensor] | None = None,
) -> Difference | None:
    """Of two flat tensors. `written` flags the elements that the first configuration changed.

    `sensitivity` finds how far each element moves for a relative change of the inputs. It is large where terms cancel,
    and is asked for only if the tensors disagree without it.
    """
    wrong = (bits(first) != bits(other)).any(1)
    if not wrong.any():
        return None
    ours, theirs = _numbers(first), _numbers(other)
    if output.follows_atomics:  # The order of programs may move values about, but not change them.
        ours, theirs, sensitivity = ours.sort().values, theirs.sort().values, None
        wrong, written = ours != theirs, None
    is_float = first.is_floating_point() and "_x2" not in str(first.dtype)
    size = ours.abs().nan_to_num(0, 0, 0)
    results = size[(size > 0) & (True if written is None else written)]
    typical = float(results.median()) if len(results) else 0.0

    def judge(terms: torch.Tensor | float) -> torch.Tensor:
        allowed = output.slack * (size + typical + terms)
        if is_float:
            return _floats(ours, theirs, first.dtype, allowed)
        if output.is_rounded:
            return _rounded_integers(ours, theirs, output, allowed)
        return torch.as_tensor(terms == 0)  # A comparison of floats, as in an argmax, may go either way at a tie.

    if is_float or output.slack:
        wrong &= judge(0.0)
    if wrong.any() and output.slack and sensitivity and (ours.isfinite() & theirs.isfinite())[wrong].all():
        wrong &= judge(sensitivity())
    if not wrong.any():
        return None
    at = int(torch.where(wrong, (ours - theirs).abs().nan_to_num(math.inf), -1).argmax())
    order = " in sorted order" * output.follows_atomics
    example = f"[{at}]{order} is {theirs[at]:g} against {ours[at]:g}"
    text = f"{int(wrong.sum()):,} of {len(first):,} elements of {name}; {example}"
    return Difference(torch.ones_like(wrong) if output.follows_atomics else wrong, text)
