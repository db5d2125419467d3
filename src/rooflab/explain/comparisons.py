"""Finds the element of a tensor at which a comparison failed, or which is not finite."""

import traceback
from collections.abc import Iterator, Mapping
from types import FrameType
from typing import Any, NamedTuple

import numpy as np
import torch

from rooflab.errors import causes
from rooflab.explain.history import Element, Journal, OperatorChange, ViewLayout
from rooflab.frontends.torch.sides import storage_of

# Beyond this many elements, an operator's input is not searched for a NaN.
_MOST_SEARCHED = 2**24


def layout_of(tensor: torch.Tensor) -> ViewLayout:
    size = tensor.element_size()
    return ViewLayout(int(tensor.storage_offset()) * size, size, tuple(tensor.shape), tensor.stride())


def history_of(tensor: torch.Tensor) -> Any:
    return () if (storage := storage_of(tensor)) is None else Journal.histories.get(storage, ())


def element_at(tensor: torch.Tensor, index: tuple[int, ...]) -> Element:
    return Element(history_of(tensor), layout_of(tensor).offset(index))


def _first(flags: torch.Tensor) -> tuple[int, ...]:
    return tuple(int(each) for each in np.unravel_index(int(flags.flatten().byte().argmax()), flags.shape))


def first_non_finite(tensor: torch.Tensor) -> tuple[int, ...] | None:
    """The index of its first NaN, or else of its first infinity."""
    if not tensor.is_floating_point() or "_x2" in str(tensor.dtype) or not 0 < tensor.numel() <= _MOST_SEARCHED:
        return None
    values = tensor.detach() if tensor.element_size() > 1 else tensor.detach().float()
    if all(each.isfinite() for each in values.aminmax()):
        return None
    return _first(is_nan if (is_nan := values.isnan()).any() else values.isinf())


class Disagreement(NamedTuple):
    """The element of one `side` of a comparison. It holds `value`, and the other side `other`."""

    side: str
    at: tuple[int, ...]
    value: Any
    other: Any
    element: Element


def disagreement(pair: dict[str, torch.Tensor], rtol: float, atol: float, equal_nan: bool) -> Disagreement | None:
    """At the greatest absolute difference, which is the first index that `assert_close` prints."""
    try:
        sides = dict(zip(pair, torch.broadcast_tensors(*pair.values()), strict=True))
        values = [each.detach().double() if each.is_floating_point() else each for each in sides.values()]
        wide = [each.to(torch.complex128 if each.is_complex() else torch.float64) for each in values]
        wrong = ~torch.isclose(wide[0], wide[1], rtol, atol, equal_nan)
    except (RuntimeError, TypeError):  # They differ in more than their values.
        return None
    if not wrong.any():
        return None
    distance = torch.where(wrong, (wide[0] - wide[1]).abs().nan_to_num(np.inf, np.finfo(float).max), -1)
    index = _first(distance == distance.max())
    return _at(list(sides.items()), index)


def _at(sides: list[tuple[str, torch.Tensor]], index: tuple[int, ...]) -> Disagreement:
    """The side that a kernel has stored goes before one that torch has computed from a kernel's result."""

    def remoteness(side: tuple[str, torch.Tensor]) -> int:
        history = history_of(side[1])
        while history and isinstance(last := history[-1], OperatorChange) and last.source:
            history = last.source[0]
        return 2 if not history else isinstance(history[-1], OperatorChange)

    (name, ours), (_, theirs) = sorted(sides, key=remoteness)
    return Disagreement(name, index, ours[index].item(), theirs[index].item(), element_at(ours, index))


def greatest_difference(first: Any, second: Any, difference: torch.Tensor) -> Disagreement | None:
    """For two tensors of one shape, of which the script has subtracted one from the other."""
    if not all(isinstance(each, torch.Tensor) and each.shape == difference.shape for each in (first, second)):
        return None
    if not difference.is_floating_point() or not 0 < difference.numel() <= _MOST_SEARCHED:
        return None
    index = np.unravel_index(int(difference.detach().abs().argmax()), difference.shape)
    return _at([("term", first), ("term", second)], tuple(map(int, index)))


def _as_tensor(value: Any) -> torch.Tensor | None:
    """An array that `.numpy()` made has its tensor as its base."""
    is_whole_tensor = isinstance(base := getattr(value, "base", None), torch.Tensor) and base.shape == value.shape
    return value if isinstance(value, torch.Tensor) else base if is_whole_tensor else None


def is_testing(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__", "").startswith(("torch.testing", "numpy.testing"))


def _tensors_of(value: Any) -> list[torch.Tensor | None]:
    """`assert_close` also takes sequences and mappings of them."""
    if isinstance(value, list | tuple | Mapping):
        items = [value[key] for key in sorted(value, key=repr)] if isinstance(value, Mapping) else value
        return [each for item in items for each in _tensors_of(item)]
    return [_as_tensor(value)]


def asserted(error: BaseException) -> Iterator[Disagreement | None]:
    """From the arguments of torch's or numpy's assertion, which its frame still has."""
    for frame, _ in (each for cause in causes(error) for each in traceback.walk_tb(cause.__traceback__)):
        given = frame.f_locals if is_testing(frame) else {}
        names = [each for each in ("actual", "expected", "desired") if each in given]
        for tensors in zip(*(_tensors_of(given[name]) for name in names), strict=False):
            pair: dict[str, Any] = {name: each for name, each in zip(names, tensors, strict=True) if each is not None}
            if len(pair) == 2:
                rtol, atol = given.get("rtol", 0), given.get("atol", 0)
                if rtol is None or atol is None:
                    rtol, atol = torch.testing._comparison.default_tolerances(*pair.values())
                yield disagreement(pair, rtol, atol, given.get("equal_nan", True))
