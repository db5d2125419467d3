"""CUDA's autocast passes CPU and meta tensors by, so the two lists of torch's documentation are applied here."""

from typing import Any

import torch

from rooflab.frontends.torch.sides import each_tensor

_TO_16_BITS = {
    "__matmul__", "addbmm", "addmm", "addmv", "addr", "baddbmm", "bmm", "chain_matmul", "linalg_multi_dot", "conv1d",
    "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d", "einsum", "gru_cell", "linear",
    "lstm_cell", "matmul", "mm", "mv", "prelu", "rnn_relu_cell", "rnn_tanh_cell", "scaled_dot_product_attention",
}  # fmt: skip
_TO_FP32 = {
    "__pow__", "__rdiv__", "__rpow__", "__rtruediv__", "acos", "asin", "binary_cross_entropy_with_logits", "cdist",
    "cosh", "cosine_embedding_loss", "cosine_similarity", "cross_entropy", "cumprod", "cumsum", "dist", "erfinv", "exp",
    "expm1", "group_norm", "hinge_embedding_loss", "kl_div", "l1_loss", "layer_norm", "log", "log10", "log1p", "log2",
    "log_softmax", "logsumexp", "margin_ranking_loss", "mse_loss", "multi_margin_loss", "multilabel_margin_loss",
    "nll_loss", "norm", "normalize", "pdist", "poisson_nll_loss", "pow", "prod", "reciprocal", "renorm", "rsqrt",
    "sinh", "smooth_l1_loss", "soft_margin_loss", "softmax", "softmin", "softplus", "sum", "tan", "triplet_margin_loss",
}  # fmt: skip
_ELIGIBLE = (torch.float16, torch.bfloat16, torch.float32)


def autocast(name: str, arguments: Any) -> Any:
    """The arguments of the function `name` in the dtypes that autocast gives them on a GPU."""
    if not torch.is_autocast_enabled("cuda") or not (name in _TO_16_BITS or name in _TO_FP32):
        return arguments
    dtype = torch.get_autocast_dtype("cuda") if name in _TO_16_BITS else torch.float32
    return each_tensor(lambda each: each.to(dtype) if each.dtype in _ELIGIBLE else each, arguments)
