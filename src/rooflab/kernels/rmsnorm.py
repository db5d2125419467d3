"""x / √(mean(x²) + eps) · weight, over the last axis."""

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
    Exact,
    Workload,
    named,
    shapes,
    smallest,
    sum_error,
)


@triton.jit(do_not_specialize=["M"])
def rmsnorm_kernel(x_ptr, weight_ptr, out_ptr, M, eps, N: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    """A model has few widths, so N is compiled in: it gives the alignment, and most often removes a mask."""
    first, rows, cols = tl.program_id(0).to(tl.int64) * ROWS, tl.arange(0, ROWS)[:, None], tl.arange(0, BLOCK)[None, :]
    offsets, inside = rows * N + cols, (first + rows < M) & (cols < N)
    weight = tl.load(weight_ptr + cols, mask=cols < N)
    x = tl.load(x_ptr + first * N + offsets, mask=inside, other=0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / N + eps)
    tl.store(out_ptr + first * N + offsets, x * scale * weight, mask=inside)


def _output(x: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
    check_tensors("rmsnorm", "x weight", x, weight, alike=1)
    require(x.ndim >= 1, "rmsnorm", "x needs at least one axis")
    check_weight("rmsnorm", "weight", weight, x.shape[-1])
    return torch.empty_like(x, memory_format=torch.contiguous_format)


def _eager(x: torch.Tensor, weight: torch.Tensor, eps: float = 1e-6) -> torch.Tensor:
    return F.rms_norm(x, weight.shape, weight, eps)


def _formula(x: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
    """Written out, because torch 2.11's `rms_norm` fails when `torch.compile` makes the width dynamic."""
    wide = x.float()
    return (wide * (wide.square().mean(-1, keepdim=True) + eps).rsqrt() * weight).to(x.dtype)


@custom_op("Tensor x, Tensor weight, float eps", _output, _formula)
def rmsnorm(x: torch.Tensor, weight: torch.Tensor, eps: float = 1e-6, *, config: Config | None = None) -> torch.Tensor:
    """RMS normalisation of x[..., N] with weight[N], which may have another dtype."""
    out = _output(x, weight, eps)
    if count := out.numel():
        N, tunable = x.shape[-1], weight.dtype == x.dtype
        x, weight, M = x.contiguous(), weight.contiguous(), count // N
        config = config or choose_config("rmsnorm", {"M": M, "N": N}, x, norm_config, tunable)
        launch_norm(rmsnorm_kernel, x, weight, None, out, eps, config)
    return out


def _reference(x: torch.Tensor, weight: torch.Tensor, eps: float = 1e-6) -> Exact:
    wide = x.double()
    value = wide * (wide.square().mean(-1, keepdim=True) + eps).rsqrt() * weight.double()
    return Exact(value, value.abs(), sum_error(x.shape[-1]) * value.abs() + smallest(x.dtype) * weight.double().abs())


WORKLOAD = Workload(
    name="rmsnorm",
    launcher=rmsnorm,
    sizes=named("M N", small=(1024, 768), medium=(4096, 1024), large=(4096, 4096), llama=(2048, 4096)),
    edge_sizes=shapes("M N", (1023, 768), (4097, 1024), (1023, 1023), (65, 50257), (9, 262144), (3, 1)),
    check_sizes=shapes("M N", (32, 128), (19, 131), (2, 16392), (9, 20001), (3, 1)),
    draw_inputs=lambda s, draw: {"x": draw.normal(s["M"], s["N"]), "weight": draw.normal(s["N"])},
    reference=_reference,
    baselines={"eager": _eager},
    compilable=_eager,
    flops=lambda s: 4 * s["M"] * s["N"],
    bytes=lambda s, e: (2 * s["M"] * s["N"] + s["N"]) * e,
    search_space=norm_space,
    stress={"x": 5000, "weight": 10},
    options=({"eps": 0.5},),
    sliced=("x",),
)  # fmt: skip
