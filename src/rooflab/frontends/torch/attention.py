"""Which fused kernel a GPU's `scaled_dot_product_attention` calls. torch decides that in C++, by asking the card."""

import contextlib
import math
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

aten = torch.ops.aten
_HALVES = (torch.float16, torch.bfloat16)
_ALIGNMENT = 8  # In elements: of flash attention's head size, and of the rows of a mask.


def _is_fusable(query: Tensor, key: Tensor, value: Tensor) -> bool:
    tensors = query, key, value
    return (
        all(each.dim() == 4 and each.stride(-1) == 1 and each.dtype == query.dtype for each in tensors)
        and all(each.size(0) == query.size(0) and each.size(2) > 0 for each in tensors)
        and key.size(1) == value.size(1)
        and query.size(-1) == key.size(-1)
    )


def _flash(query: Tensor, key: Tensor, value: Tensor, dropout: float, is_causal: bool, scale: float | None) -> Tensor:
    size = query.size(-1)
    if padding := -size % _ALIGNMENT:
        query, key, value = (pad(each, (0, padding)) for each in (query, key, value))
    scale = 1 / math.sqrt(int(size)) if scale is None else scale
    result = aten._scaled_dot_product_flash_attention(query, key, value, dropout, is_causal, scale=scale)[0]
    return result[..., :size] if padding else result


def _aligned(mask: Tensor, query: Tensor, key: Tensor) -> Tensor:
    if mask.stride(-1) != 1 or any(stride % _ALIGNMENT != 0 for stride in mask.stride()[:-1]):
        length = mask.size(-1)
        mask = pad(mask, (0, _ALIGNMENT - length % _ALIGNMENT))[..., :length]
    return mask.expand(*query.shape[:3], key.size(2))


def attention(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, dropout_p: float = 0.0,
    is_causal: bool = False, *, scale: float | None = None, enable_gqa: bool = False,
) -> Tensor:  # fmt: skip
    """Flash attention if it applies, else the memory-efficient kernel, else torch's plain operators."""
    backends, mask = torch.backends.cuda, attn_mask
    if mask is not None and mask.dtype == torch.bool:
        blocked, open_ = (torch.scalar_tensor(each, dtype=query.dtype, device=mask.device) for each in (-math.inf, 0.0))
        mask = torch.where(mask, open_, blocked)
    if _is_fusable(query, key, value):
        same_heads = query.size(1) == key.size(1)
        if (
            backends.flash_sdp_enabled()
            and mask is None
            and query.dtype in _HALVES
            and value.size(-1) == query.size(-1) <= 256
            and (same_heads or enable_gqa)
            and (not is_causal or query.size(2) == key.size(2))
        ):
            return _flash(query, key, value, dropout_p, is_causal, scale)
        if backends.mem_efficient_sdp_enabled() and same_heads and query.dtype in (*_HALVES, torch.float32):
            keeps_sums = torch.is_grad_enabled() and any(each.requires_grad for each in (query, key, value))
            mask = None if mask is None else _aligned(mask, query, key)
            efficient = aten._scaled_dot_product_efficient_attention
            return efficient(query, key, value, mask, keeps_sums, dropout_p, is_causal, scale=scale)[0]
    options: dict[str, Any] = {"scale": scale, "enable_gqa": enable_gqa}
    return aten._scaled_dot_product_attention_math(query, key, value, mask, dropout_p, is_causal, **options)[0]


@contextlib.contextmanager
def registered(key: str, kernels: dict[str, Any]) -> Iterator[None]:
    """Within, these of aten's operators have these kernels. They do not count as kernels of the user's."""
    library = torch.library.Library("aten", "IMPL")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # That a kernel is replaced.
            for name, kernel in kernels.items():
                library.impl(name, kernel, key, allow_override=True)
        torch.library._impls.difference_update(library._op_impls)
        yield
    finally:
        library._destroy()


def choosing_kernels() -> contextlib.AbstractContextManager[None]:
    """For the fake tensors of torch.compile, which are the only ones that the dispatcher sees on the GPU."""
    return registered("AutogradCUDA", {"scaled_dot_product_attention": attention})
