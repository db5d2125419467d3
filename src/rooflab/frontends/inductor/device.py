"""What the compiler's Python code asks of the device."""

import torch
from torch._dynamo import device_interface
from torch._inductor.runtime import triton_helpers
from torch._subclasses import fake_tensor

from rooflab.frontends.inductor.patches import Patches, nothing
from rooflab.frontends.torch.attention import choosing_kernels, registered

# A build of torch that has no GPU kernels for these would take them apart before Inductor sees them.
_FUSED = ("_fused_rms_norm", "silu_backward", "mish_backward")
_FROM_TORCH_CUDA = (
    "current_device", "set_device", "synchronize", "get_device_properties", "memory_allocated", "is_bf16_supported",
)  # fmt: skip


def install(patches: Patches) -> None:
    interface = device_interface.CudaInterface
    for name in _FROM_TORCH_CUDA:
        patches.set(interface, name, staticmethod(getattr(torch.cuda, name)))
    for name in ("get_raw_stream", "exchange_device", "maybe_exchange_device"):
        patches.set(interface, name, staticmethod(lambda index: 0))
    patches.set(device_interface, "caching_worker_device_properties", {"cuda": [torch.cuda.get_device_properties(0)]})
    patches.set(torch._C, "_cuda_getCurrentRawStream", lambda index: 0, create=True)
    patches.set(triton_helpers, "set_driver_to_gpu", nothing)
    patches.set(fake_tensor, "init_gpu_context", nothing)
    patches.set(fake_tensor.FakeTensorMode, "avoid_device_init", True)
    patches.enter_context(choosing_kernels())
    missing = [name for name in _FUSED if not torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{name}", "CUDA")]
    patches.enter_context(registered("CUDA", dict.fromkeys(missing, nothing)))  # Only fake tensors get there.
