"""x / √(mean(x²) + eps) · weight, over the last axis."""

from __future__ import annotations

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from rooflab.kernels.hopper import prefetch
from rooflab.kernels.launch import check_shape, check_tensors
from rooflab.kernels.row_launch import as_rows, by_alignment, launch_rows, search_space
from rooflab.kernels.rows import edge_columns, lane_sums, load_edge, locate, store_edge
from rooflab.kernels.workload import Config, Exact, Workload, named, shapes, smallest, sum_error


@triton.jit
def rmsnorm_kernel(
    x_ptr: tl.tensor, out_ptr: tl.tensor, weight_ptr: tl.tensor, aligned_weight_ptr: tl.tensor, eps: tl.tensor,
    M: tl.tensor, N: tl.tensor,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, LANES: tl.constexpr, LOOP: tl.constexpr, PEEL: tl.constexpr,
    PREFETCH: tl.constexpr,
) -> None:  # fmt: skip
    _, live, start, head, length = locate(M, N, ROWS, BLOCK, PEEL)
    body, out, cols = x_ptr + start, out_ptr + start, tl.arange(0, BLOCK)[None, :]
    weights = aligned_weight_ptr + head * tl.cast(length, tl.int64)
    if PEEL:
        edge_cols, on_edge = edge_columns(head, length, N, live, LANES)
        edge = load_edge(x_ptr, start - head + edge_cols, on_edge, 0)
        edge_weight = load_edge(weight_ptr, edge_cols, on_edge, 0)
    weight = tl.load(weights + cols, mask=cols < length)
    x = tl.load(body + cols, mask=live & (cols < length), other=0).to(tl.float32)
    if PREFETCH:
        prefetch(x_ptr, M, N, ROWS)
    squares = lane_sums(x * x, LANES)
    if PEEL:
        squares += tl.sum(edge * edge, 0)
    if LOOP:
        for first in range(BLOCK, length, BLOCK):
            later = first + cols
            more = tl.load(body + later, mask=live & (later < length), other=0, eviction_policy="evict_last")
            squares += lane_sums(more.to(tl.float32) * more.to(tl.float32), LANES)
    scale = tl.rsqrt(tl.sum(squares, 1, keep_dims=True) / N + eps)
    tl.store(out + cols, x * scale * weight, mask=live & (cols < length))
    if LOOP:
        # Backwards, because the end of the row is what the cache is most likely still to hold.
        for done in range(tl.cdiv(length, BLOCK) - 1):
            later = (tl.cdiv(length, BLOCK) - 1 - done) * BLOCK + cols
            more = tl.load(body + later, mask=live & (later < length), eviction_policy="evict_first")
            result = more * scale * tl.load(weights + later, mask=later < length)
            tl.store(out + later, result, mask=live & (later < length), eviction_policy="evict_first")
    if PEEL:
        store_edge(out_ptr, start - head + edge_cols, edge * scale * edge_weight, on_edge)


def rmsnorm(x: torch.Tensor, weight: torch.Tensor, eps: float = 1e-6, *, config: Config | None = None) -> torch.Tensor:
    """RMS normalisation of x[..., N] with weight[N]."""
    check_tensors("rmsnorm", x=x, weight=weight)
    rows, out, weight = as_rows("rmsnorm", x), x.new_empty(x.shape), weight.contiguous()
    check_shape("rmsnorm", "weight", weight, x.shape[-1])
    if out.numel():
        launch_rows(
            "rmsnorm", "M N", rmsnorm_kernel, rows, out, weight, by_alignment(weight), float(eps), config=config
        )
    return out


def _reference(x: torch.Tensor, weight: torch.Tensor, eps: float = 1e-6) -> Exact:
    wide = x.double()
    value = wide * (wide.square().mean(-1, keepdim=True) + eps).rsqrt() * weight.double()
    return Exact(value, value.abs(), sum_error(x.shape[-1]) * value.abs() + smallest(x.dtype) * weight.double().abs())


def _eager(x: torch.Tensor, weight: torch.Tensor, eps: float = 1e-6) -> torch.Tensor:
    return F.rms_norm(x, weight.shape, weight, eps)


WORKLOAD = Workload(
    name="rmsnorm",
    launcher=rmsnorm,
    sizes=named("M N", small=(1024, 768), medium=(4096, 1024), large=(4096, 4096), llama=(2048, 4096)),
    edge_sizes=shapes("M N", (1023, 768), (4097, 1024), (1023, 1023), (65, 50257), (9, 262144), (3, 1)),
    interpreter_sizes=shapes("M N", (32, 128), (19, 131), (2, 16392), (9, 20001), (3, 1)),
    draw_inputs=lambda s, draw: {"x": draw.normal(s["M"], s["N"]), "weight": draw.normal(s["N"])},
    reference=_reference,
    baselines={"eager": _eager},
    compilable=_eager,
    flops=lambda s: 4 * s["M"] * s["N"],
    bytes=lambda s, e: (2 * s["M"] * s["N"] + s["N"]) * e,
    search_space=search_space,
    stress={"x": 5000, "weight": 10},
    options=({"eps": 0.5},),
    sliced=("x",),
)  # fmt: skip
