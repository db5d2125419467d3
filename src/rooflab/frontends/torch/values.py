"""The tensors of an emulated run, which hold real values."""

import contextlib
import math
import re
from collections.abc import Callable
from typing import Any

import psutil
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from rooflab.frontends.torch.tensors import CPU, EMPTY, SIZED, GpuTensors, Operators, each_tensor, size_of, tensors_in
from rooflab.frontends.triton.call import Call

# Beside the tensors there must be room for the sanitizer's records, and for the script's reference.
SHARE_OF_MEMORY = 0.25
# Only on a GPU do these take an `out_dtype`.
_PRODUCTS = ("mm", "bmm", "addmm", "baddbmm")
# A GPU sums these, or the gradients of their weights, in fp32, and the CPU in 16 bits.
_SUMS = (
    "layer_norm", "group_norm", "batch_norm", "instance_norm", "embedding", "embedding_bag", "cross_entropy", "nll_loss"
)  # fmt: skip
_HALVES = (torch.float16, torch.bfloat16)


def _whole(tensor: torch.Tensor) -> torch.Tensor:
    """Every element of the tensor's storage."""
    return tensor.detach().as_strided((tensor.untyped_storage().nbytes() // tensor.element_size(),), (1,), 0)


def _poison(tensor: torch.Tensor, held: int) -> None:
    """Fill all but the first `held` bytes with what no kernel would leave by chance: NaN, or the largest integer."""
    whole, dtype = _whole(tensor)[-(-held // tensor.element_size()) :], tensor.dtype
    with contextlib.suppress(RuntimeError, TypeError):  # torch cannot fill packed types, such as fp4.
        is_number = dtype.is_floating_point or dtype.is_complex
        whole.fill_(math.nan if is_number else True if dtype == torch.bool else torch.iinfo(dtype).max)


def _in_fp32(func: Any, args: tuple, kwargs: dict[str, Any]) -> torch.Tensor:
    """The first float decides the result's dtype. What `func` updates, such as running statistics, is copied back."""
    floats = [each for each in tensors_in((args, kwargs)) if each.is_floating_point()]
    if not floats or floats[0].dtype not in _HALVES:
        return func(*args, **kwargs)
    wide = {id(each): each.float() for each in floats}
    args, kwargs = each_tensor(lambda each: wide.get(id(each), each), (args, kwargs))
    result = func(*args, **kwargs)
    for each in floats:
        if not torch.allclose(each.float(), wide[id(each)], rtol=0, atol=0, equal_nan=True):
            each.data.copy_(wide[id(each)].data)
    return result.to(floats[0].dtype)


class RealTensors(GpuTensors):
    """`refuse` raises, with the reason that it is given."""

    underneath = CPU

    def __init__(self, address: Callable[[torch.Tensor], int], refuse: Callable[[str], None]) -> None:
        super().__init__(address)
        self._refuse = refuse

    def compute(self, func: Any, name: str, args: tuple, kwargs: dict[str, Any], on_gpu: bool) -> Any:
        if isinstance(func, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
            with Operators(self):
                return func(*args, **kwargs)
        if name in SIZED and (size := size_of(func, args, kwargs).nbytes) > 2**26:
            limit = SHARE_OF_MEMORY * psutil.virtual_memory().available
            if size > limit:
                self._refuse(
                    f"a tensor of {size / 2**30:.3g} GiB is too large to emulate in the free memory (the limit "
                    f"is {limit / 2**30:.3g} GiB); use smaller sizes, or `rooflab inspect`, which needs no memory"
                )
        if name in _PRODUCTS and ("out_dtype" in kwargs or (args and isinstance(args[-1], torch.dtype))):
            dtype = kwargs.pop("out_dtype", None) if "out_dtype" in kwargs else args[-1]
            args = tuple(each.to(dtype or each.dtype) for each in tensors_in(args))
        if name in _SUMS and on_gpu:
            return _in_fp32(func, args, kwargs)
        if name == "histc" and on_gpu and args and not args[0].is_floating_point():  # Only a GPU counts integers.
            out = kwargs.pop("out", None)
            counts = func(args[0].double(), *args[1:], **kwargs).to(args[0].dtype)
            return counts if out is None else out.resize_(counts.shape).copy_(counts)
        if name == "scaled_dot_product_attention" and on_gpu:  # The script may have chosen a backend of the GPU's.
            with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]):
                return func(*args, **kwargs)
        held = args[0].untyped_storage().nbytes() if name in ("resize_", "resize_as_") else 0
        try:
            result = func(*args, **kwargs)
        except NotImplementedError as error:
            if lacking := re.match(r"Could not run ('.+?') with arguments from the 'CPU'", str(error)):
                self._refuse(f"torch has no CPU version of {lacking[1]}")
            raise
        takes_size = name == "new" and all(type(each) in (int, torch.Size) for each in args[1:])
        if (name in EMPTY or takes_size or name in ("resize_", "resize_as_")) and result.layout == torch.strided:
            _poison(result, held)
        return result

    def check_arguments(self, call: Call) -> None:
        for name, tensor in call.tensors():
            with torch._C.DisableTorchFunction():
                is_real = tensor.is_cpu
            if not is_real or not (self.on_gpu(tensor) or self.is_pinned(tensor)):
                raise ValueError(f"Pointer argument ({name}) cannot be accessed from Triton (cpu tensor?)")


class Contents:
    """What the tensors of a launch held at one moment."""

    def __init__(self) -> None:
        self._saved: dict[int, tuple[str, torch.Tensor, torch.Tensor]] = {}

    def add(self, call: Call) -> None:
        for name, tensor in call.tensors():
            if (key := tensor.untyped_storage().data_ptr()) not in self._saved:
                self._saved[key] = name, (whole := _whole(tensor)), whole.clone()

    def now(self) -> "Contents":
        later = Contents()
        later._saved = {key: (name, whole, whole.clone()) for key, (name, whole, _) in self._saved.items()}
        return later

    def restore(self) -> None:
        for _, whole, saved in self._saved.values():
            whole.untyped_storage().copy_(saved.untyped_storage())  # Autograd must not take it for a change.

    def difference(self) -> str | None:
        """How the tensors now differ from then, by more than another order of rounding would explain."""
        for name, whole, saved in self._saved.values():
            if torch.equal(whole.view(torch.uint8), saved.view(torch.uint8)):
                continue
            new, old = whole.double(), saved.double()
            wrong = whole != saved
            if whole.is_floating_point():
                # An fp32 result often comes from 16-bit products, whose rounding changes with the tiles.
                tolerance = max(4 * torch.finfo(whole.dtype).eps, 2e-2 if whole.element_size() < 8 else 1e-6)
                typical = old[old.isfinite()].abs().mean().nan_to_num().item()
                wrong = ~torch.isclose(new, old, rtol=tolerance, atol=2 * tolerance * typical, equal_nan=True)
            if count := int(wrong.sum()):
                at = int(wrong.nonzero()[0])
                return f"{count:,} of {len(old):,} elements of {name}; [{at}] is {new[at]:g} against {old[at]:g}"
        return None
