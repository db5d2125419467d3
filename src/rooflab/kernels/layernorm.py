"""(x − mean) / √(variance + eps) · weight + bias, over the last axis."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from rooflab.kernels.custom_op import custom_op
from rooflab.kernels.launch import (
    check_tensors,
    check_weight,
    choose_config,
    require,
)
from rooflab.kernels.norms import launch_norm, norm_config, norm_space
from rooflab.kernels.workload import (
    Config,
    Draw,
    Exact,
    Inputs,
    Shape,
    Workload,
    named,
    shapes,
    smallest,
    sum_error,
)


@triton.jit(do_not_specialize=["M"])
def layernorm_kernel(
    x_ptr, weight_ptr, bias_ptr, out_ptr, M, eps, N: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr
):
    """A model has few widths, so N is compiled in: it gives the alignment, and most often removes a mask."""
    first, rows, cols = tl.program_id(0).to(tl.int64) * ROWS, tl.arange(0, ROWS)[:, None], tl.arange(0, BLOCK)[None, :]
    offsets, inside = rows * N + cols, (first + rows < M) & (cols < N)
    weight, bias = tl.load(weight_ptr + cols, mask=cols < N), tl.load(bias_ptr + cols, mask=cols < N)
    x = tl.load(x_ptr + first * N + offsets, mask=inside, other=0).to(tl.float32)
    # Two passes over the registers: E[x²] − E[x]² would cancel when the mean is large.
    x = tl.where(cols < N, x - tl.sum(x, 1, keep_dims=True) / N, 0.0)
    scale = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / N + eps)
    tl.store(out_ptr + first * N + offsets, x * scale * weight + bias, mask=inside)


def _output(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor, eps: float) -> torch.Tensor:
    check_tensors("layernorm", "x weight bias", x, weight, bias, alike=1)
    require(x.ndim >= 1, "layernorm", "x needs at least one axis")
    check_weight("layernorm", "weight", weight, x.shape[-1])
    check_weight("layernorm", "bias", bias, x.shape[-1])
    return torch.empty_like(x, memory_format=torch.contiguous_format)


def _eager(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor, eps: float = 1e-5) -> torch.Tensor:
    if not x.dtype == weight.dtype == bias.dtype:
        return _eager(x.float(), weight.float(), bias.float(), eps).to(x.dtype)
    return F.layer_norm(x, weight.shape, weight, bias, eps)


@custom_op("Tensor x, Tensor weight, Tensor bias, float eps", _output, _eager)
def layernorm(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor, eps: float = 1e-5, *, config: Config | None = None
) -> torch.Tensor:
    """Layer normalisation of x[..., D] with weight[D] and bias[D], which may have another dtype."""
    out = _output(x, weight, bias, eps)
    if count := out.numel():
        N, tunable = x.shape[-1], x.dtype == weight.dtype == bias.dtype
        x, weight, bias, M = x.contiguous(), weight.contiguous(), bias.contiguous(), count // N
        config = config or choose_config("layernorm", {"B": M, "D": N}, x, norm_config, tunable)
        launch_norm(layernorm_kernel, x, weight, bias, out, eps, config)
    return out


def _reference(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor, eps: float = 1e-5) -> Exact:
    wide, gain = x.double(), weight.double()
    variance, mean = torch.var_mean(wide, -1, correction=0, keepdim=True)
    scale = (variance + eps).rsqrt()
    normal = (wide - mean) * scale
    # An error in the mean follows the size of the data, not of its deviations.
    floor = sum_error(x.shape[-1]) * (normal.abs() + wide.abs().mean(-1, keepdim=True) * scale) + smallest(x.dtype)
    return Exact(normal * gain + bias.double(), (normal * gain).abs(), floor * gain.abs())


def _draw_inputs(s: Shape, draw: Draw) -> Inputs:
    """Each row has a mean of its own: on centred noise, a kernel that forgot the mean would be nearly right."""
    x = draw.normal(s["B"], s["D"]).add_(draw.normal(s["B"], 1))
    return {"x": x, "weight": draw.normal(s["D"]), "bias": draw.normal(s["D"])}


WORKLOAD = Workload(
    name="layernorm",
    launcher=layernorm,
    sizes=named(
        "B D", tiny=(32, 128), small=(256, 512), medium=(1024, 1024), large=(4096, 2048), xlarge=(8192, 4096),
        wide=(1024, 8192), llm_7b=(4096, 4096), llm_13b=(4096, 5120),
    ),
    edge_sizes=shapes("B D", (1023, 1023), (4097, 4097), (65, 50257), (9, 262144), (3, 1)),
    check_sizes=shapes("B D", (32, 128), (19, 131), (2, 16392), (9, 20001), (3, 1)),
    draw_inputs=_draw_inputs,
    reference=_reference,
    baselines={"eager": _eager},
    compilable=_eager,
    flops=lambda s: 8 * s["B"] * s["D"],
    bytes=lambda s, e: (2 * s["B"] * s["D"] + 2 * s["D"]) * e,
    search_space=norm_space,
    stress={"x": 5000, "weight": 10, "bias": 10},
    options=({"eps": 0.5},),
    sliced=("x",),
)  # fmt: skip
