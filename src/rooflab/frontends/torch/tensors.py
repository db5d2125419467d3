"""Tensors that say they are on the absent GPU. Underneath each is a CPU tensor, or in a dry run a meta tensor.

A storage counts as the GPU's unless it is marked as the host's. So the gradients that autograd makes out of sight, and
the tensors that a caller made beforehand, are on the GPU.
"""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _device as default_device
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from rooflab.frontends.torch.cuda import DEVICE

CPU = torch.device("cpu")
EMPTY = {"empty", "empty_strided", "empty_permuted", "empty_like", "new_empty", "new_empty_strided"}
# These make a tensor of a size that their arguments give, however small their inputs are.
SIZED = {
    "empty", "empty_strided", "zeros", "ones", "full", "rand", "randn", "randint", "randperm", "normal", "arange",
    "linspace", "eye", "repeat", "outer", "new_empty", "new_zeros", "new_ones", "new_full",
}  # fmt: skip
FROM_DATA = {"tensor", "as_tensor", "asarray", "scalar_tensor"}
# CUDA's autocast passes these tensors by, so its two lists are applied here, for the common operators.
_AUTOCAST_DOWN = {
    "linear", "matmul", "__matmul__", "mm", "bmm", "mv", "addmm", "baddbmm", "einsum", "conv1d", "conv2d", "conv3d",
    "scaled_dot_product_attention",
}  # fmt: skip
_AUTOCAST_UP = {
    "softmax", "log_softmax", "layer_norm", "group_norm", "sum", "cumsum", "prod", "norm", "exp", "log", "pow",
    "__pow__", "rsqrt", "softplus", "cross_entropy", "nll_loss", "mse_loss", "l1_loss", "kl_div",
}  # fmt: skip
_GPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CUDA)


def each_tensor(change: Callable[[torch.Tensor], Any], value: Any) -> Any:
    return tree_map_only(torch.Tensor, change, value)


def tensors_in(value: object) -> list[torch.Tensor]:
    if isinstance(value, list | tuple | dict):
        return [each for item in (value.values() if isinstance(value, dict) else value) for each in tensors_in(item)]
    return [value] if isinstance(value, torch.Tensor) else []


def to_meta(value: Any) -> Any:
    """`value` with each tensor as one without memory. Strides, offset and storage size stay: all shape the code."""

    def convert(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.is_meta:
            return tensor
        elements = tensor.untyped_storage().nbytes() // tensor.element_size()
        storage = torch.empty(elements, dtype=tensor.dtype, device="meta")
        meta = storage.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
        return meta.requires_grad_(tensor.requires_grad)

    return each_tensor(convert, value)


def size_of(func: Any, args: tuple, kwargs: dict[str, Any]) -> torch.Tensor:
    """What one of SIZED would make, without its memory. If that takes a tensor's value to tell, it counts as empty."""
    changes: dict[str, Any] = {"device": "meta"} if "device" in kwargs or not tensors_in((args, kwargs)) else {}
    changes |= {"generator": None} if "generator" in kwargs else {}
    with torch._C._DisableTorchDispatch(), contextlib.suppress(Exception):  # The real call raises its own errors.
        return func(*to_meta(args), **(to_meta(kwargs) | changes))
    return torch.empty(0, device="meta")


def _is_gpu(device: Any) -> bool:
    return isinstance(device, int) or torch.device(device).type == "cuda"


def _has_gpu_body(func: Any) -> bool:
    """Whether this is a custom operator with a body for the GPU, which CPU and meta tensors would not reach."""
    if func.namespace in ("aten", "prims", "profiler"):
        return False
    keys = ("CUDA", "CompositeExplicitAutograd")
    return any(torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), key) for key in keys)


class Operators(TorchDispatchMode):
    """Runs the GPU's body of each custom operator."""

    def __init__(self, tensors: "GpuTensors") -> None:
        super().__init__()
        self.tensors = tensors

    def __torch_dispatch__(self, func: Any, types: object, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunction():
            if not (_has_gpu_body(func) and any(map(self.tensors.on_gpu, tensors_in((args, kwargs))))):
                return self.answer(func, args, kwargs)
        with self, self.tensors.again():
            return func.redispatch(_GPU_KERNEL, *args, **kwargs)

    def answer(self, func: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        return func(*args, **kwargs)


class GpuTensors(TorchFunctionMode):
    """Keeps track of which tensors are on the GPU. A subclass says what they hold."""

    underneath: torch.device

    def __init__(self, address: Callable[[torch.Tensor], int]) -> None:
        super().__init__()
        self._host: weakref.WeakSet[Any] = weakref.WeakSet()
        self._placement: dict[str, Callable[..., Any]] = {
            "device": lambda tensor: DEVICE if self.on_gpu(tensor) else CPU,
            "is_cuda": self.on_gpu,
            "is_cpu": lambda tensor: not self.on_gpu(tensor),
            "is_meta": lambda tensor: False,
            "get_device": lambda tensor: 0 if self.on_gpu(tensor) else -1,
            "data_ptr": lambda tensor: address(tensor) if self.on_gpu(tensor) else tensor.data_ptr(),
            "to": self._to,
            "type_as": self._to,
            "cuda": lambda tensor, *args, **kwargs: self._move(tensor, True),
            "cpu": lambda tensor, *args, **kwargs: self._move(tensor, False),
            "pin_memory": lambda tensor, *args: self._move(tensor, False, copy=True, pinned=True),
            "is_pinned": self.is_pinned,
            "record_stream": lambda tensor, stream: None,
        }
        self._pinned: weakref.WeakSet[Any] = weakref.WeakSet()

    def compute(self, func: Any, name: str, args: tuple, kwargs: dict[str, Any], on_gpu: bool) -> Any:
        """The result of any function of torch that is not about where a tensor is."""
        raise NotImplementedError

    def on_gpu(self, tensor: torch.Tensor) -> bool:
        return not (torch._C._has_storage(tensor) and tensor.untyped_storage() in self._host)

    def is_pinned(self, tensor: torch.Tensor) -> bool:
        return tensor.untyped_storage() in self._pinned

    def _on_host(self, result: Any, inputs: list[torch.Tensor], pinned: bool = False) -> Any:
        """Mark what is new in `result` as the host's."""
        old = [each.untyped_storage() for each in inputs if torch._C._has_storage(each)]
        for tensor in filter(torch._C._has_storage, tensors_in(result)):
            if (storage := tensor.untyped_storage()) not in old:
                self._host.add(storage)
                if pinned:
                    self._pinned.add(storage)
        return result

    def _move(self, tensor: torch.Tensor, to_gpu: bool, pinned: bool = False, **changes: Any) -> torch.Tensor:
        changes["copy"] = changes.get("copy") or to_gpu != self.on_gpu(tensor)
        moved = tensor.to(self.underneath if to_gpu and tensor.is_cpu else tensor.device, **changes)
        return moved if to_gpu else self._on_host(moved, [tensor], pinned)

    def _to(self, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        to_gpu = self.on_gpu(tensor)
        changes: dict[str, Any] = {key: kwargs[key] for key in ("copy", "memory_format") if key in kwargs}
        for value in (*args, *(kwargs.get(key) for key in ("device", "dtype", "other"))):
            if isinstance(value, torch.Tensor):
                to_gpu, changes["dtype"] = self.on_gpu(value), value.dtype
            elif isinstance(value, torch.dtype | type):
                changes["dtype"] = value
            elif str(value) == "meta":
                return tensor.to(*args, **kwargs)
            elif value is not None and not isinstance(value, bool):
                to_gpu = _is_gpu(value)
        return self._move(tensor, to_gpu, **changes)

    def __torch_function__(self, func: Any, types: object, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs, name = dict(kwargs or {}), getattr(func, "__name__", "")
        if name == "__get__":
            name = getattr(func.__self__, "__name__", "")
        if name in self._placement and args and isinstance(args[0], torch.Tensor):
            is_truly_meta = args[0].is_meta and self.underneath == CPU
            return func(*args, **kwargs) if is_truly_meta else self._placement[name](*args, **kwargs)
        if name in ("device", "_parse_to"):
            # A build of torch without a GPU cannot tell what kind of device a bare index means.
            return func(*(DEVICE if args and type(args[0]) is int else arg for arg in args[:1]), *args[1:], **kwargs)
        if name in ("__set__", "_has_compatible_shallow_copy_type"):
            return func(*args)
        inputs, device, pinned = tensors_in((args, kwargs)), kwargs.get("device"), kwargs.pop("pin_memory", False)
        if device is None and not inputs and func in default_device._device_constructors():
            device = default_device.CURRENT_DEVICE
        if str(device) == "meta":
            return func(*args, **kwargs)
        on_gpu = any(map(self.on_gpu, inputs)) if device is None else _is_gpu(device)
        if device is not None:
            kwargs["device"] = self.underneath if on_gpu else CPU
            if name in ("as_tensor", "asarray") and not isinstance(args[0], list | tuple):
                tensor = args[0] if inputs else self._on_host(func(*args), [])
                return self._move(tensor, on_gpu, dtype=kwargs.get("dtype") or tensor.dtype)
        elif name in FROM_DATA and args and isinstance(args[0], list | tuple):
            on_gpu = False
        if on_gpu and torch.is_autocast_enabled("cuda") and name in _AUTOCAST_DOWN | _AUTOCAST_UP:
            dtype = torch.get_autocast_dtype("cuda") if name in _AUTOCAST_DOWN else torch.float32
            eligible = (torch.float16, torch.bfloat16, torch.float32)
            args, kwargs = each_tensor(lambda each: each.to(dtype) if each.dtype in eligible else each, (args, kwargs))
        result = self.compute(func, name, args, kwargs, on_gpu)
        return result if on_gpu else self._on_host(result, inputs, pinned)

    @contextlib.contextmanager
    def again(self) -> Iterator[None]:
        """A mode is off while it handles a call, such as `backward()`, but the user's code below that needs it."""
        with torch._C._EnableTorchFunction(), self:
            yield

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        backward, from_numpy = torch.autograd._engine_run_backward, torch.from_numpy
        restore, tag = torch.serialization.default_restore_location, torch.serialization.location_tag

        def run_backward(*args: Any, **kwargs: Any) -> Any:
            with self.again():
                return backward(*args, **kwargs)

        def tagged(storage: Any) -> str:
            return str(DEVICE) if tag(storage) == "cpu" and storage not in self._host else tag(storage)

        def restored(storage: Any, location: str) -> Any:
            if location.startswith("cuda") or location == self.underneath.type == "meta":
                return restore(storage, self.underneath.type)
            self._host.add(getattr(storage := restore(storage, location), "_untyped_storage", storage))
            return storage

        with (
            mock.patch.object(torch.autograd, "_engine_run_backward", run_backward),
            mock.patch.multiple(torch.serialization, default_restore_location=restored, location_tag=tagged),
            mock.patch.object(torch, "from_numpy", lambda array: self._on_host(from_numpy(array), [])),
            self,
        ):
            yield
