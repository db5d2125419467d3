"""The values that a dry run keeps: those of small tensors, such as sequence lengths and block tables.

Every tensor on the GPU is a meta tensor there. A small one has a copy on the CPU, which torch's operators keep up to
date. Whatever a kernel may have written, or an operator computed from an unknown value, becomes unknown.
"""

import contextlib
import hashlib
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from rooflab.frontends.torch.addresses import bytes_of
from rooflab.frontends.torch.sides import each_tensor, tensors_in, written_by

MOST_INTEGERS = 2**22
# Floats are kept for the integers that come from them, as a router's choice of experts does.
MOST_FLOATS = 2**18
_UNFILLED = ("empty", "new_empty")
# These never read the tensor that they fill.
_OVERWRITING = ("copy_", "fill_", "zero_", "random_", "normal_", "uniform_", "bernoulli_", "exponential_")
# Too slow for a dry run, whatever their size.
_COSTLY = ("conv", "attention", "linalg", "_fft")
_MOST_PRODUCTS = 2**26


def is_integer(tensor: torch.Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex())


def is_small(tensor: torch.Tensor) -> bool:
    elements = max(tensor.numel(), tensor.untyped_storage().nbytes() // tensor.element_size())
    return elements <= (MOST_INTEGERS if is_integer(tensor) else MOST_FLOATS)


@dataclass
class _Copy:
    """`known` has a flag for each of the storage's bytes, or is None while all are."""

    storage: Any
    known: np.ndarray | None = None
    digest: bytes | None = None

    def flags(self, tensor: torch.Tensor) -> np.ndarray:
        if self.known is None:
            self.known = np.ones(self.storage.nbytes(), bool)
        size = tensor.element_size()
        strides = (*(stride * size for stride in tensor.stride()), 1)
        return np.ndarray((*tensor.shape, size), bool, self.known, int(tensor.storage_offset()) * size, strides)


def _view(storage: Any, like: torch.Tensor) -> torch.Tensor:
    view = torch.empty(0, dtype=like.dtype, device=storage.device)
    return view.set_(storage, like.storage_offset(), like.shape, like.stride())


class KnownValues:
    """Its methods are called where torch's modes do not see them. A CPU tensor is its own copy."""

    def __init__(self) -> None:
        self._copies: weakref.WeakKeyDictionary[Any, _Copy] = weakref.WeakKeyDictionary()
        self._stale: weakref.WeakSet[Any] = weakref.WeakSet()  # A caller's CPU storages that a kernel would change.
        self._awaited: weakref.WeakKeyDictionary[Any, list[Callable[[], bool]]] = weakref.WeakKeyDictionary()

    def _copy_of(self, tensor: torch.Tensor) -> _Copy | None:
        if not torch._C._has_storage(tensor):
            return None
        storage = tensor.untyped_storage()
        if any([is_written() for is_written in self._awaited.pop(storage, ())]):  # noqa: C419  (all must be asked)
            self.forget(tensor)
        if not tensor.is_meta:
            return None if storage in self._stale else _Copy(storage)
        copy = self._copies.get(storage)
        return copy if copy and copy.storage.nbytes() == storage.nbytes() else None

    def values(self, tensor: torch.Tensor) -> torch.Tensor | None:
        """A CPU tensor that shares the copy's memory, if every element is known."""
        if (copy := self._copy_of(tensor)) is None:
            return None if tensor.numel() else torch.empty(tensor.shape, dtype=tensor.dtype)
        if not tensor.is_meta:
            return tensor
        is_known = copy.known is None or not tensor.numel() or copy.flags(tensor).all()
        return _view(copy.storage, tensor) if is_known else None

    def is_stale(self, tensor: torch.Tensor) -> bool:
        return not tensor.is_meta and torch._C._has_storage(tensor) and self._copy_of(tensor) is None

    def keep(self, meta_storage: Any, storage: Any) -> None:
        """A meta storage holds what this CPU storage does now."""
        self._copies[meta_storage] = _Copy(storage.clone())

    def forget(self, tensor: torch.Tensor) -> None:
        """Everything in its storage."""
        if not tensor.is_meta:
            self._stale.add(tensor.untyped_storage())
        elif copy := self._copies.get(tensor.untyped_storage()):
            copy.known = np.zeros(copy.storage.nbytes(), bool)

    def forget_if(self, tensor: torch.Tensor, is_written: Callable[[], bool]) -> None:
        """`is_written` may have to wait for a compilation, so it is asked only when the values are next needed."""
        self._awaited.setdefault(tensor.untyped_storage(), []).append(is_written)

    def for_kernel(self, tensor: torch.Tensor) -> tuple[np.ndarray, bytes] | None:
        """The bytes of an integer tensor's storage and their digest, if all its elements are known."""
        if not (is_integer(tensor) and tensor.numel() and is_small(tensor)) or self.values(tensor) is None:
            return None
        copy = self._copy_of(tensor)
        assert copy
        data = bytes_of(copy.storage)
        copy.digest = copy.digest or hashlib.blake2b(data.data, digest_size=16).digest()
        return data, copy.digest

    def _allocate(self, tensor: torch.Tensor) -> _Copy:
        size = tensor.untyped_storage().nbytes()
        copy = _Copy(torch.zeros(size, dtype=torch.uint8).untyped_storage(), np.zeros(size, bool))
        self._copies[tensor.untyped_storage()] = copy
        return copy

    def _set(self, tensor: torch.Tensor, values: torch.Tensor | None) -> None:
        """Record what a meta tensor now holds, or that this is not known."""
        copy = self._copy_of(tensor)
        if not tensor.numel() or (copy is None and (values is None or not is_small(tensor))):
            return
        copy = copy or self._allocate(tensor)
        if values is not None:
            _view(copy.storage, tensor).copy_(values)
        flags, copy.digest = copy.flags(tensor), None
        flags[...] = values is not None
        copy.known = None if copy.known is not None and copy.known.all() else copy.known

    def as_meta(self, values: torch.Tensor) -> torch.Tensor:
        meta = torch.empty_like(values, device="meta")
        self._set(meta, values)
        return meta

    def on_cpu(self, func: Any, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]] | None:
        """The arguments of an operator with CPU tensors in place of meta tensors, if it reads only known values."""
        written = written_by(func, args, kwargs)
        outs = tensors_in([kwargs.get(each.name) for each in func._schema.arguments if each.is_out])
        unread = written if func._opname in _OVERWRITING else outs
        if func._opname.startswith("new_") or func._opname.endswith("_like"):
            unread = [args[0]]
        found: dict[int, torch.Tensor] = {}
        for tensor in tensors_in((args, kwargs)):
            if any(tensor is each for each in unread):
                shape = tensor.shape if is_small(tensor) or not func._opname.startswith("new_") else (0,)
                values = torch.empty(shape, dtype=tensor.dtype) if is_small(tensor) or shape == (0,) else None
            else:
                values = self.values(tensor)
                values = values.clone() if values is not None and any(tensor is each for each in written) else values
            if values is None:
                return None
            found[id(tensor)] = values
        args, kwargs = each_tensor(lambda tensor: found[id(tensor)], (args, kwargs))
        return args, kwargs | ({"device": torch.device("cpu")} if "device" in kwargs else {})

    def run(self, func: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        """Run an operator on meta tensors, and on their copies too where that gives small results."""
        name = func._opname
        if func.is_view or name.startswith(_UNFILLED) or torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs)
        result, written = func(*args, **kwargs), written_by(func, args, kwargs)
        made = [each for each in tensors_in(result) if not any(each is other for other in written)]
        outputs = [each for each in made + written if each.is_meta and torch._C._has_storage(each)]
        if not outputs:
            return result
        is_cheap = func.namespace == "aten" and all(map(is_small, outputs)) and not _is_costly(name, args, outputs)
        values: list[Any] = [None] * len(made + written)
        if is_cheap and (on_cpu := self.on_cpu(func, args, kwargs)):
            with contextlib.suppress(NotImplementedError):  # The CPU lacks it, as it does much of fp8.
                results, changed = tensors_in(func(*on_cpu[0], **on_cpu[1])), written_by(func, *on_cpu)
                values = [each for each in results if not any(each is other for other in changed)] + changed
        for tensor, held in zip(made + written, values, strict=False):
            if tensor.is_meta and torch._C._has_storage(tensor):
                self._set(tensor, held if held is not None and held.shape == tensor.shape else None)
        return result


def _is_costly(name: str, args: tuple, outputs: list[torch.Tensor]) -> bool:
    if name.endswith("mm"):
        return outputs[0].numel() * tensors_in(args)[-2].shape[-1] > _MOST_PRODUCTS
    return any(part in name for part in _COSTLY)
