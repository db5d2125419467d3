"""The real tensors that the compiler makes on the GPU, as for `torch.tensor(0.5, device="cuda")` in traced code.

Each is a CPU tensor that is marked as the GPU's. That holds in a dry run too, since Inductor reads their values.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental import proxy_tensor
from torch.overrides import TorchFunctionMode

from rooflab.frontends.inductor.patches import Patches, nothing
from rooflab.frontends.torch.attention import registered
from rooflab.frontends.torch.cuda import DEVICE
from rooflab.frontends.torch.sides import Sides, storage_of, tensors_in, unseen
from rooflab.frontends.torch.tensors import CPU


def is_plain(tensor: object) -> bool:
    """Whether it has a storage of its own, unlike the fake and functional tensors of a trace."""
    return (
        isinstance(tensor, torch.Tensor)
        and type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        and not torch._is_functional_tensor(tensor)
        and storage_of(tensor) is not None
    )


def _is_gpu(device: object) -> bool:
    return isinstance(device, torch.device | str) and str(device).startswith("cuda")


class RealConstants(TorchFunctionMode):
    """While Inductor lowers a graph: it answers where they are, and keeps what is computed from them there."""

    def __init__(self, sides: Sides) -> None:
        super().__init__()
        self._sides = sides

    def _is_on_gpu(self, tensor: torch.Tensor) -> bool:
        return is_plain(tensor) and self._sides.of(tensor) == "gpu"

    def __torch_function__(self, func: Any, types: object, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if name == "__get__":
            is_asked = getattr(func.__self__, "__name__", "") == "device" and self._is_on_gpu(args[0])
            return DEVICE if is_asked else func(*args)
        inputs = tensors_in((args, kwargs))
        if torch._C._len_torch_dispatch_stack() or not all(map(is_plain, inputs)):
            return func(*args, **kwargs)
        devices = [each for each in (*args, *kwargs.values()) if isinstance(each, torch.device) or _is_gpu(each)]
        if name == "device" or not any(map(_is_gpu, devices) if devices else map(self._is_on_gpu, inputs)):
            return func(*args, **kwargs)
        args = tuple(CPU if _is_gpu(each) else each for each in args)
        kwargs = {key: CPU if _is_gpu(each) else each for key, each in kwargs.items()}
        if name == "to" and not self._is_on_gpu(args[0]):
            kwargs["copy"] = True
        return self._sides.mark(func(*args, **kwargs), "gpu", inputs)


def making_constants(patches: Patches, sides: Sides) -> None:
    """For as long as a graph is traced. torch would compute with constants out of sight, and lose their side."""

    def is_on_gpu(tensor: torch.Tensor) -> bool:
        with unseen():
            return is_plain(tensor) and sides.of(tensor) == "gpu"

    def allocate(size: Any, stride: Any, dtype: Any = None, **_: object) -> torch.Tensor:
        with unseen():
            return sides.mark(torch.empty_strided(size, stride, dtype=dtype, device=CPU), "gpu", [])

    def copy(original: Callable[..., Any], tensor: torch.Tensor, memo: Any) -> torch.Tensor:
        copied = original(tensor, memo)
        return sides.mark(copied, "gpu", []) if is_on_gpu(tensor) else copied

    def fake(original: Callable[..., Any], mode: Any, func: Any, types: Any, args: Any = (), *rest: Any) -> Any:
        if func not in mode.lift_fns or not is_on_gpu(args[0]):
            return original(mode, func, types, args, *rest)
        with Patches() as inner:
            inner.set(mode, "may_turn_const", lambda tensor: False)
            return original(mode, func, types, args, *rest)

    def trace(original: Callable[..., Any], mode: Any, func: Any, early: bool, args: tuple, kwargs: dict) -> Any:
        if not any(map(_is_gpu, (*args, *kwargs.values()))):
            return original(mode, func, early, args, kwargs)
        with Patches() as inner:
            inner.set(proxy_tensor, "CONSTANT_NUMEL_LIMIT", -1)
            return original(mode, func, early, args, kwargs)

    patches.enter_context(registered("CUDA", {"empty_strided": allocate}))
    patches.set(torch._C, "_set_only_lift_cpu_tensors", nothing)
    patches.wrap(FakeTensorMode, "dispatch", fake)
    patches.wrap(proxy_tensor, "proxy_call", trace)
    patches.wrap(torch.Tensor, "__deepcopy__", copy)
