"""Softmax over the last axis."""

import torch
import triton
import triton.language as tl

from rooflab.kernels.custom_op import custom_op
from rooflab.kernels.launch import (
    cdiv,
    check_tensors,
    choose_config,
    launch,
    require,
)
from rooflab.kernels.row_choice import default_config, is_long, lanes_of, launch_long, search_space
from rooflab.kernels.rows import (
    as_scalar,
    block_columns,
    exp,
    join_exponentials,
    lane_exponentials,
    load_remainder,
    locate,
    own_blocks,
    row_max,
    row_sum,
    share_sums,
    shared_sums,
    store_remainder,
)
from rooflab.kernels.workload import (
    FP32_UNIT,
    Config,
    Exact,
    Workload,
    named,
    shapes,
    sum_error,
)


@triton.jit(do_not_specialize=["M", "N"])
def softmax_kernel(
    x_ptr, out_ptr, M, N, ROWS: tl.constexpr, BLOCK: tl.constexpr, LANES: tl.constexpr, PEEL: tl.constexpr
):
    """For rows that fit in a block: each is read once, and stays in registers."""
    base, body, length, remainder, in_remainder = locate(M, N, ROWS, LANES, PEEL)
    x_ptr, out_ptr, cols = x_ptr + base, out_ptr + base, tl.arange(0, BLOCK)[None, :]
    ends = load_remainder(x_ptr, remainder, in_remainder, -float("inf"))
    x = tl.load(x_ptr + (body + cols), mask=cols < length, other=-float("inf")).to(tl.float32)
    peak = row_max(x, ends, PEEL)
    ends, x = exp(ends - peak), exp(x - peak)
    scale = 1 / row_sum(x, ends, PEEL)
    store_remainder(out_ptr, remainder, ends * scale, in_remainder)
    tl.store(out_ptr + (body + cols), x * scale, mask=cols < length)


@triton.jit(do_not_specialize=["M", "N"])
def long_softmax_kernel(
    x_ptr, parts_ptr, out_ptr, M, N,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, PARTS: tl.constexpr, LANES: tl.constexpr, PEEL: tl.constexpr,
    SUM: tl.constexpr, WRITE: tl.constexpr,
):  # fmt: skip
    """For longer rows, which are read twice."""
    if SUM:
        peaks, totals = lane_exponentials(x_ptr, M, N, ROWS, BLOCK, PARTS, LANES, PEEL)
    else:
        peaks, totals = shared_sums(parts_ptr, ROWS, PARTS)
    peak, total = join_exponentials(peaks, totals)
    if WRITE:
        peak, total = as_scalar(peak), as_scalar(total)
        base, body, length, remainder, in_remainder = locate(M, N, ROWS, LANES, PEEL)
        x_ptr, out_ptr, steps, scale = x_ptr + base, out_ptr + base, own_blocks(N, BLOCK, PARTS), 1 / total
        ends = load_remainder(x_ptr, remainder, in_remainder, 0)
        store_remainder(out_ptr, remainder, exp(ends - peak) * scale, in_remainder)
        for step in range(steps):
            # Backwards, because the end of the row is what the cache is most likely still to hold.
            cols = block_columns(steps - 1 - step, BLOCK, PARTS)
            x = tl.load(x_ptr + (body + cols), mask=cols < length, eviction_policy="evict_first")
            tl.store(out_ptr + (body + cols), exp(x - peak) * scale, mask=cols < length, eviction_policy="evict_first")
    else:
        share_sums(parts_ptr, peak, total, ROWS, PARTS)


def _output(x: torch.Tensor) -> torch.Tensor:
    check_tensors("softmax", "x", x)
    require(x.ndim >= 1, "softmax", "x needs at least one axis")
    return torch.empty_like(x, memory_format=torch.contiguous_format)


def _eager(x: torch.Tensor) -> torch.Tensor:
    return x.softmax(-1)


@custom_op("Tensor x", _output, _eager)
def softmax(x: torch.Tensor, *, config: Config | None = None) -> torch.Tensor:
    """Softmax over the last axis of `x`, of any width."""
    out = _output(x)
    if count := out.numel():
        x, N = x.contiguous(), x.shape[-1]
        M = count // N
        config = config or choose_config("softmax", {"R": M, "C": N}, x, default_config)
        config = config | {"LANES": lanes_of(x, config), "PEEL": N % 8 != 0}
        if is_long(config, N):
            launch_long(long_softmax_kernel, M, x, out, M, N, **config)
        else:
            launch(softmax_kernel, (cdiv(M, config["ROWS"]),), x, out, M, N, **config)
    return out


def _reference(x: torch.Tensor) -> Exact:
    wide = x.double()
    value = wide.softmax(-1)
    # An error of d in an exponent is a relative error of d in the result.
    exponent_error = 4 * FP32_UNIT * (wide.abs() + wide.amax(-1, keepdim=True).abs()).nan_to_num(posinf=0.0)
    return Exact(value, value, value * (sum_error(x.shape[-1]) + exponent_error))


WORKLOAD = Workload(
    name="softmax",
    launcher=softmax,
    sizes=named(
        "R C", tiny=(32, 128), small=(256, 512), medium=(1024, 1024), large=(4096, 4096), xlarge=(8192, 8192),
        wide=(1024, 32768), narrow=(32768, 128), vocab=(4096, 50257),
    ),
    edge_sizes=shapes("R C", (1023, 1023), (4097, 4097), (1024, 50257), (9, 262144), (3, 1)),
    check_sizes=shapes("R C", (32, 128), (19, 131), (2, 16392), (9, 20001), (3, 1)),
    draw_inputs=lambda s, draw: {"x": draw.normal(s["R"], s["C"])},
    reference=_reference,
    baselines={"eager": _eager},
    compilable=_eager,
    flops=lambda s: 5 * s["R"] * s["C"],
    bytes=lambda s, e: 2 * s["R"] * s["C"] * e,
    search_space=search_space,
    stress={"x": 5000},
    sliced=("x",),
)  # fmt: skip
