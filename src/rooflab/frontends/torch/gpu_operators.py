"""CPU versions of the operators that only a GPU has, and that a graph compiled for a GPU calls by name."""

import contextlib
import math
from typing import Any

import torch
from torch import Tensor

from rooflab.frontends.torch.attention import aten, registered
from rooflab.frontends.torch.sides import tensors_in
from rooflab.frontends.torch.tensors import to_meta


def _as_on_a_gpu(operator: Any, args: tuple, kwargs: dict[str, Any], values: dict[int, Tensor | None]) -> tuple:
    """The operator's results in the GPU's dtypes and layouts, with these values by position. The others are zeros."""
    results = list(operator(*to_meta(args), **kwargs))
    for number, like in enumerate(results):
        if tensors_in(like):
            results[number] = torch.empty_strided(like.shape, like.stride(), dtype=like.dtype).zero_()
            if (value := values.get(number)) is not None:
                results[number][tuple(map(slice, value.shape[: like.dim()]))].copy_(value)
    return tuple(results)


class _Attention:
    """In fp32. Grouped keys and values are repeated for their queries, and `seed` decides what dropout keeps."""

    def __init__(
        self, inputs: tuple[Tensor, ...], bias: Tensor | None, dropout: float, is_causal: bool, scale: float | None,
        seed: Tensor,
    ) -> None:  # fmt: skip
        query, key, value = inputs
        self._group = query.size(1) // key.size(1)
        self._query = query.float()
        self._key, self._value = (each.float().repeat_interleave(self._group, 1) for each in (key, value))
        self._scale = query.size(-1) ** -0.5 if scale is None else scale
        scores = self._query @ self._key.mT * self._scale + (0 if bias is None else bias.float())
        if is_causal:
            scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -math.inf)
        self.sums, self._weights = scores.logsumexp(-1), aten._safe_softmax(scores, -1)
        self._kept: Tensor | float = 1.0
        if dropout:
            generator = torch._C.Generator().manual_seed(int(seed.flatten()[0].item()))
            self._kept = (torch.rand(scores.shape, generator=generator) >= dropout) / (1 - dropout)

    def output(self) -> Tensor:
        return (self._weights * self._kept) @ self._value

    def gradients(self, grad: Tensor) -> dict[int, Tensor | None]:
        """Of the query, the key, the value and the bias."""
        of_weights = grad.float() @ self._value.mT * self._kept
        of_scores = self._weights * (of_weights - (of_weights * self._weights).sum(-1, keepdim=True))
        of_key, of_value = of_scores.mT @ self._query * self._scale, (self._weights * self._kept).mT @ grad.float()
        of_key, of_value = (each.unflatten(1, (-1, self._group)).sum(2) for each in (of_key, of_value))
        return dict(enumerate((of_scores @ self._key * self._scale, of_key, of_value, of_scores)))


def _named(operator: Any, args: tuple, kwargs: dict[str, Any]) -> dict[str, Any]:
    parameters = operator.default._schema.arguments
    given = dict(zip((each.name for each in parameters), args, strict=False)) | kwargs
    return {each.name: given.get(each.name, each.default_value) for each in parameters}


def _attention_of(given: dict[str, Any], seed: Tensor) -> _Attention:
    inputs = given["query"], given["key"], given["value"]
    return _Attention(inputs, given.get("attn_bias"), given["dropout_p"], given["is_causal"], given["scale"], seed)


def _forward(operator: Any, place_of_seed: int) -> Any:
    def run(*args: Any, **kwargs: Any) -> tuple:
        given = _named(operator, args, kwargs)
        seed = torch.randint(2**31, ()) if given["dropout_p"] else torch.tensor(0)
        found = _attention_of(given, seed)
        sums = found.sums if given.get("compute_log_sumexp", True) else None
        return _as_on_a_gpu(operator, args, kwargs, {0: found.output(), 1: sums, place_of_seed: seed})

    return run


def _backward(operator: Any) -> Any:
    def run(*args: Any, **kwargs: Any) -> tuple:
        given = _named(operator, args, kwargs)
        return _as_on_a_gpu(operator, args, kwargs, _attention_of(given, given["philox_seed"]).gradients(args[0]))

    return run


def on_the_cpu() -> contextlib.AbstractContextManager[None]:
    kernels = {}
    for name, place_of_seed in (
        ("_scaled_dot_product_flash_attention", 6),
        ("_scaled_dot_product_efficient_attention", 2),
    ):
        kernels[name] = _forward(getattr(aten, name), place_of_seed)
        kernels[f"{name}_backward"] = _backward(getattr(aten, f"{name}_backward"))
    return registered("CPU", kernels)
