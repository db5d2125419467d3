"""Fills uninitialised tensors with poison: values that no kernel would leave by chance."""

import contextlib
import math
from collections.abc import Callable
from typing import Any

import torch

from rooflab.frontends.torch.sides import unseen

EMPTY = {"empty", "empty_strided", "empty_permuted", "empty_like", "new_empty", "new_empty_strided"}
_RESIZING = ("resize_", "resize_as_")


def poison(tensor: torch.Tensor, held: int) -> None:
    """Poison all but the first `held` bytes of its storage: with NaN, the largest integer, or True."""
    dtype, size = tensor.dtype, tensor.element_size()
    with unseen(), contextlib.suppress(RuntimeError, TypeError):  # torch cannot fill packed types, such as fp4.
        count = tensor.untyped_storage().nbytes() // size
        unwritten = tensor.detach().as_strided((count,), (1,), 0)[-(-held // size) :]
        if not (dtype.is_floating_point or dtype.is_complex):
            unwritten.fill_(True if dtype == torch.bool else torch.iinfo(dtype).max)
        elif size == 1:  # In the FNUZ types, a byte with every bit set is a number.
            unwritten.fill_(math.nan)
        else:  # Arithmetic gives another NaN than this one, so `count_poisoned` can tell them apart.
            unwritten.view(torch.uint8).fill_(255)


def call_and_poison(
    func: Any, name: str, args: tuple, kwargs: dict[str, Any], notify: Callable[[torch.Tensor, int], None] | None = None
) -> Any:
    """Call the torch function `func`, and poison any memory that it allocates without initialising.

    `notify` gets such a tensor, and how many bytes at the start of its storage keep their values.
    """
    held = args[0].untyped_storage().nbytes() if name in _RESIZING else 0
    result = func(*args, **kwargs)
    takes_size = name == "new" and all(type(each) in (int, torch.Size) for each in args[1:])
    if (name in EMPTY or name in _RESIZING or takes_size) and result.layout == torch.strided:
        poison(result, held)
        if notify:
            notify(result, held)
    return result


def count_poisoned(tensor: torch.Tensor) -> int:
    """How many elements still hold poison. Only floats of 16 bits or more can show that: others may be results."""
    if not tensor.is_floating_point() or tensor.element_size() == 1:
        return 0
    bits = {2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.element_size()]
    return int((tensor.detach().view(bits) == -1).sum())
