"""Keeps the matrix products of a user's reference affordable on a CPU."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

from rooflab.frontends.torch.sides import each_tensor, storage_of, tensors_in
from rooflab.kernels.workload import Inputs

_PRODUCTS = ("mm", "bmm", "addmm", "baddbmm", "matmul", "__matmul__", "linear", "einsum")


class ProductsInFp32(TorchFunctionMode):
    """Multiplies 16-bit matrices as a card does: in fp32, rounded once. In 16 bits a CPU can be far slower."""

    def __torch_function__(self, func: Any, types: object, args: tuple = (), kwargs: dict | None = None) -> Any:
        if getattr(func, "__name__", "") in _PRODUCTS and not kwargs and not isinstance(args[-1], torch.dtype):
            first, *others = tensors_in(args)
            is_narrow = first.dtype in (torch.float16, torch.bfloat16) and all(x.dtype == first.dtype for x in others)
            is_on_cpu = (storage := storage_of(first)) is not None and storage.device.type == "cpu"
            if is_narrow and is_on_cpu and not torch.is_autocast_enabled():
                return func(*each_tensor(torch.Tensor.float, args)).to(first.dtype)
        return func(*args, **(kwargs or {}))


def matrix_flops_of(function: Callable[..., Any], inputs: Inputs) -> int:
    """Counted with no values, and so only up to the first step that needs them."""
    with FlopCounterMode(display=False) as counter, contextlib.suppress(Exception):
        function(**each_tensor(lambda x: torch.empty_like(x, device="meta"), inputs))
    return counter.get_total_flops()
