"""The helpers that Inductor's generated Python code calls, where they would bypass rooflab's modes."""

from collections.abc import Callable
from typing import Any

import torch
from torch._C._dynamo import guards
from torch._inductor.async_compile import AsyncCompile

from rooflab.frontends.inductor.patches import Patches
from rooflab.frontends.torch.cuda import DEVICE
from rooflab.frontends.torch.gpu_operators import on_the_cpu
from rooflab.frontends.torch.sides import tensors_in, unseen
from rooflab.frontends.torch.tensors import CPU, GpuTensors


def _allocator(**where: Any) -> Callable[..., torch.Tensor]:
    return lambda size, stride, dtype: torch.empty_strided(size, stride, dtype=dtype, **where)


def _assert_size_stride(original: Callable[..., Any], tensor: torch.Tensor, size: Any, stride: Any, *what: str) -> Any:
    """One of torch's operators may lay its result out otherwise on the CPU. It gets the layout of the GPU's."""
    try:
        return original(tensor, size, stride, *what)
    except AssertionError:
        if not (what and what[0].startswith("torch.ops.aten.") and tuple(tensor.shape) == tuple(size)):
            raise
    tensor.data = tensor.new_empty_strided(size, stride).copy_(tensor)
    return True


def install(patches: Patches, tensors: GpuTensors) -> None:
    def host_kernel(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Callable[..., None]:
        """The part of a graph that is on the host is compiled C++, which takes raw pointers."""
        kernel = original(*args, **kwargs)

        def run(*arguments: Any) -> None:
            with unseen():
                if tensors.lend(tensors_in(arguments)):
                    kernel(*arguments)

        return run

    patches.set(guards, "_empty_strided_cuda", _allocator(device=DEVICE))
    patches.set(guards, "_empty_strided_cpu", _allocator(device=CPU))
    patches.set(guards, "_empty_strided_cpu_pinned", _allocator(device=CPU, pin_memory=True))
    patches.wrap(guards, "assert_size_stride", _assert_size_stride)
    patches.wrap(AsyncCompile, "cpp_pybinding", host_kernel)
    patches.enter_context(on_the_cpu())
