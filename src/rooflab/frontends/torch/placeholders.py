"""The tensors of a dry run, which hold no memory: placeholders for their values, and shapes that depend on values.

A number reads as 0.0 or 1, chosen so that the usual checks pass: errors are small, and counts are not zero. Small
tensors on the host stay real, so that code which computes sizes from them still works.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from rooflab.frontends.torch.tensors import (
    CPU,
    FROM_DATA,
    SIZED,
    GpuTensors,
    Operators,
    each_tensor,
    size_of,
    tensors_in,
    to_meta,
)

REAL_ELEMENTS = 2**18
aten = torch.ops.aten


def placeholder(tensor: torch.Tensor) -> Any:
    """What each element of `tensor` reads as."""
    if tensor.dtype == torch.bool:
        return getattr(tensor, "_reads_as", True)
    return 0.0 if tensor.is_floating_point() or tensor.is_complex() else 1


def _truth(func: Any, args: tuple, kwargs: dict) -> bool | None:
    """What a mask reads as: nothing is NaN or differs, and `error.max() > limit` agrees with `error.max().item()`."""
    if func.overloadpacket in (aten.any, aten.all):
        return bool(placeholder(args[0]))
    if torch.Tag.pointwise not in func.tags:
        return None

    def sample(tensor: torch.Tensor) -> torch.Tensor:
        return torch.tensor(placeholder(tensor), dtype=torch.float32 if tensor.is_floating_point() else tensor.dtype)

    return bool(func(*each_tensor(sample, args), **each_tensor(sample, kwargs)))


def _everywhere(mask: torch.Tensor) -> torch.Tensor:
    return mask.new_empty((mask.numel(), mask.dim()), dtype=torch.int64)


def _index(tensor: torch.Tensor, indices: list) -> torch.Tensor:
    spread: list[torch.Tensor | None] = []
    for index in indices:
        spread += _everywhere(index).unbind(1) if index is not None and index.dtype == torch.bool else [index]
    return aten.index.Tensor(tensor, spread)


def _unique(tensor: torch.Tensor, *args: object, **kwargs: object) -> tuple[torch.Tensor, ...]:
    places = tensor.new_empty(tensor.shape, dtype=torch.int64)
    return tensor.flatten(), places, places.flatten()


# Every element counts as selected and as distinct: that gives the largest shape that the values could give.
_ANSWERS: dict[Any, Callable[..., Any]] = {
    aten._local_scalar_dense.default: placeholder,
    aten.equal.default: lambda left, right: True,
    aten.allclose.default: lambda *args, **kwargs: True,
    aten.nonzero.default: _everywhere,
    aten.masked_select.default: lambda tensor, mask: torch.broadcast_tensors(tensor, mask)[0].flatten(),
    aten._unique2.default: _unique,
    aten.unique_consecutive.default: _unique,
    aten.bincount.default: lambda keys, weights=None, minlength=0: keys.new_empty(
        max(minlength, 2), dtype=torch.int64 if weights is None else weights.dtype
    ),
    aten.repeat_interleave.Tensor: lambda repeats, output_size=None: repeats.new_empty(output_size or repeats.numel()),
}


class _Placeholders(Operators):
    """Answers the operators that need values."""

    tensors: "HollowTensors"

    def answer(self, func: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        if not any(tensor.is_meta for tensor in tensors_in((args, kwargs))):
            return func(*args, **kwargs)
        masked = func is aten.index.Tensor and any(i is not None and i.dtype == torch.bool for i in args[1])
        if masked or func in _ANSWERS:
            self.tensors.report()
            return (_index if masked else _ANSWERS[func])(*args, **kwargs)
        result = func(*args, **kwargs)
        if isinstance(result, torch.Tensor) and result.dtype == torch.bool:
            truth = _truth(func, args, kwargs)
            result._reads_as = getattr(args[0], "_reads_as", True) if truth is None else truth  # type: ignore[attr-defined]
        return result


class HollowTensors(GpuTensors):
    """`report` is called whenever a placeholder is read."""

    underneath = torch.device("meta")

    def __init__(self, address: Callable[[torch.Tensor], int], report: Callable[[], None]) -> None:
        super().__init__(address)
        self.report = report

    def compute(self, func: Any, name: str, args: tuple, kwargs: dict[str, Any], on_gpu: bool) -> Any:
        hollow = any(tensor.is_meta for tensor in tensors_in((args, kwargs)))
        if hollow and name in ("numpy", "__array__", "tolist", "__format__", "__repr__"):
            filled = self._filled(args[0])
            if name in ("__format__", "__repr__") and filled.dim():
                return f"tensor(<placeholder>, size={tuple(filled.shape)}, dtype={filled.dtype})"
            return getattr(filled, name)(*args[1:], **kwargs)
        if hollow and name in FROM_DATA and args and isinstance(args[0], list | tuple):
            return func(each_tensor(lambda tensor: self._filled(tensor).tolist(), args[0]), *args[1:], **kwargs)
        if hollow and name in ("copy_", "__setitem__") and args[0].is_cpu:
            return func(*each_tensor(self._filled, args), **kwargs)
        if hollow:
            # Operators take a CPU scalar beside any device, and its value may matter, as a size does.
            args, kwargs = each_tensor(lambda each: to_meta(each) if each.dim() else each, (args, kwargs))
            kwargs |= {"device": "meta"} if kwargs.get("device") else {}
        elif not on_gpu and name in SIZED and (sized := size_of(func, args, kwargs)).numel() > REAL_ELEMENTS:
            return sized
        return func(*args, **kwargs)

    def _filled(self, tensor: torch.Tensor) -> torch.Tensor:
        """A CPU tensor that repeats the placeholder, in the memory of one element."""
        if not tensor.is_meta:
            return tensor
        self.report()
        return torch.tensor(placeholder(tensor), dtype=tensor.dtype, device=CPU).expand(tensor.shape)

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        with super().installed(), _Placeholders(self):
            yield
