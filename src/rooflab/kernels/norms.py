"""What `layernorm` and `rmsnorm` share: the kernels for peeled rows, and for rows that are longer than a block.

With a bias each is layernorm, and without one rmsnorm.

The aligned middle of a peeled row starts at any of its first 8 columns, where the weights are not aligned. So with
PEEL, a first launch makes 8 copies of the weights, each shifted by one column more.
"""

import torch
import triton
import triton.language as tl

from rooflab.hardware.target import Target
from rooflab.kernels.launch import cdiv, launch
from rooflab.kernels.row_choice import default_config, is_long, lanes_of, launch_long, row_config, search_space
from rooflab.kernels.rows import (
    as_scalar,
    block_columns,
    lane_sums,
    load_remainder,
    locate,
    own_blocks,
    row_starts,
    row_sum,
    share_sums,
    shared_sums,
    store_remainder,
)
from rooflab.kernels.workload import Config, Shape

_SHIFT_BLOCK = 256


@triton.jit
def _copy_start(shift, N: tl.constexpr):
    """Where the copy starts whose first element is that of column `shift`."""
    return shift * ((N + 7) // 8 * 8)


@triton.jit
def shift_weights_kernel(weight_ptr, bias_ptr, weights_ptr, biases_ptr, N: tl.constexpr, BLOCK: tl.constexpr):
    shift, cols = tl.program_id(1), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    offsets, inside = _copy_start(shift, N) + cols, shift + cols < N
    weight = tl.load(weight_ptr + shift + cols, mask=inside)
    if bias_ptr is not None:
        tl.store(biases_ptr + offsets, tl.load(bias_ptr + shift + cols, mask=inside), mask=inside)
    tl.store(weights_ptr + offsets, weight, mask=inside)


@triton.jit(do_not_specialize=["M"])
def peeled_norm_kernel(
    x_ptr, weight_ptr, bias_ptr, out_ptr, M, eps,
    N: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, LANES: tl.constexpr,
):  # fmt: skip
    """For rows that fit in a block. Without a bias it adds -0.0, which compiles to nothing."""
    base, body, length, remainder, in_remainder = locate(M, N, ROWS, LANES, True)
    x_ptr, out_ptr, start, cols = x_ptr + base, out_ptr + base, row_starts(N, ROWS, True), tl.arange(0, BLOCK)[None, :]
    inside, weight_offsets = cols < length, _copy_start(body - start, N) + cols
    ends = load_remainder(x_ptr, remainder, in_remainder, 0)
    end_weight = load_remainder(weight_ptr, remainder - start, in_remainder, 0)
    end_bias = load_remainder(bias_ptr, remainder - start, in_remainder, 0) if bias_ptr is not None else -0.0
    x = tl.load(x_ptr + (body + cols), mask=inside, other=0).to(tl.float32)
    weight = tl.load(weight_ptr + weight_offsets, mask=inside)
    bias = tl.load(bias_ptr + weight_offsets, mask=inside) if bias_ptr is not None else -0.0
    if bias_ptr is not None:
        mean = row_sum(x, ends, True) / N
        ends, x = tl.where(in_remainder, ends - mean, 0.0), tl.where(inside, x - mean, 0.0)
    scale = tl.rsqrt(row_sum(x * x, ends * ends, True) / N + eps)
    store_remainder(out_ptr, remainder, ends * scale * end_weight + end_bias, in_remainder)
    tl.store(out_ptr + (body + cols), x * scale * weight + bias, mask=inside)


@triton.jit(do_not_specialize=["M"])
def long_norm_kernel(
    x_ptr, parts_ptr, weight_ptr, bias_ptr, out_ptr, M, eps,
    N: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, PARTS: tl.constexpr, LANES: tl.constexpr,
    PEEL: tl.constexpr, SUM: tl.constexpr, WRITE: tl.constexpr,
):  # fmt: skip
    """A row is read twice."""
    base, body, length, remainder, in_remainder = locate(M, N, ROWS, LANES, PEEL, 8 if PEEL else 1)
    x_ptr, out_ptr, steps, shift = x_ptr + base, out_ptr + base, own_blocks(N, BLOCK, PARTS), 0.0
    ends = load_remainder(x_ptr, remainder, in_remainder, 0)
    if bias_ptr is not None:
        # E[x²] − E[x]² cancels when the mean is large, so moments are taken about the mean of the first block.
        cols = tl.arange(0, BLOCK)[None, :]
        x = tl.load(x_ptr + (body + cols), mask=cols < length, other=0).to(tl.float32)
        shift = tl.sum(x, 1, keep_dims=True) / tl.maximum(tl.minimum(length, BLOCK), 1)
    if SUM:
        sums, squares = tl.zeros((ROWS, LANES), tl.float32), tl.zeros((ROWS, LANES), tl.float32)
        for step in range(steps):
            cols = block_columns(step, BLOCK, PARTS)
            x = tl.load(x_ptr + (body + cols), mask=cols < length, other=0).to(tl.float32)
            x = tl.where(cols < length, x - shift, 0.0) if bias_ptr is not None else x
            sums, squares = sums + lane_sums(x, LANES), squares + lane_sums(x * x, LANES)
        if PEEL:
            shifted = tl.where(in_remainder, ends - shift, 0.0)
            sums, squares = sums + tl.sum(shifted, 0), squares + tl.sum(shifted * shifted, 0)
    else:
        sums, squares = shared_sums(parts_ptr, ROWS, PARTS)
    drift = tl.sum(sums, 1, keep_dims=True) if bias_ptr is not None else 0.0
    square = tl.sum(squares, 1, keep_dims=True)
    if WRITE:
        mean = as_scalar(shift + drift / N) if bias_ptr is not None else 0.0
        scale, start = as_scalar(tl.rsqrt(square / N - (drift / N) * (drift / N) + eps)), row_starts(N, ROWS, PEEL)
        ends = (ends - mean) * scale * load_remainder(weight_ptr, remainder - start, in_remainder, 0)
        if bias_ptr is not None:
            ends += load_remainder(bias_ptr, remainder - start, in_remainder, 0)
        store_remainder(out_ptr, remainder, ends, in_remainder)
        for step in range(steps):
            # Backwards, because the end of the row is what the cache is most likely still to hold.
            cols = block_columns(steps - 1 - step, BLOCK, PARTS)
            inside, weight_offsets = cols < length, cols + (_copy_start(body - start, N) if PEEL else 0)
            x = tl.load(x_ptr + (body + cols), mask=inside, eviction_policy="evict_first").to(tl.float32)
            x = (x - mean) * scale * tl.load(weight_ptr + weight_offsets, mask=inside)
            if bias_ptr is not None:
                x += tl.load(bias_ptr + weight_offsets, mask=inside)
            tl.store(out_ptr + (body + cols), x, mask=inside, eviction_policy="evict_first")
    else:
        share_sums(parts_ptr, drift, square, ROWS, PARTS)


def _can_peel(shape: Shape) -> bool:
    """The copies of the weights are to be small beside the rows, and within 32-bit offsets."""
    rows, width = shape.values()
    return width % 8 != 0 and rows >= 16 and 32 < width < 2**27


def norm_config(target: Target, shape: Shape, dtype: torch.dtype) -> Config:
    """A small input is loaded an element at a time, which costs less than the launch that shifts the weights."""
    rows, width = shape.values()
    peel = _can_peel(shape) and rows * width >= (131072 if target.is_amd else 24576) * target.compute_units
    config = default_config(target, shape, dtype)
    # A peeled row of over 12,288 and its weights would take all of an SM's registers, so it too is read twice.
    twice = config["PARTS"] == 1 if "PARTS" in config else peel and width > 12288
    if not target.is_amd and dtype.itemsize == 2 and twice:
        # With the most threads an SM takes few rows at once, and L2 has room for them beside the weights.
        config = row_config(target, 1, *((8192, 8) if width <= 40960 else (32768, 32)), PARTS=1)
    return config | ({"PEEL": True} if peel else {})


def norm_space(target: Target, shape: Shape, dtype: torch.dtype) -> list[Config]:
    configs = search_space(target, shape, dtype)
    return configs + [config | {"PEEL": True} for config in configs if _can_peel(shape)]


def launch_norm(
    kernel: triton.JITFunction, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, out: torch.Tensor,
    eps: float, config: Config,
) -> None:  # fmt: skip
    """Fill `out` from contiguous tensors. `kernel` takes the usual case: rows that fit in a block, and no PEEL."""
    N, config = x.shape[-1], dict(config)
    M, peel = x.numel() // N, config.pop("PEEL", False)
    if peel:
        weights = weight.new_empty(8 * cdiv(N, 8) * 8)
        biases = None if bias is None else bias.new_empty(len(weights))
        launch(shift_weights_kernel, (cdiv(N, _SHIFT_BLOCK), 8), weight, bias, weights, biases, N, _SHIFT_BLOCK)
        weight, bias = weights, biases
    grid, rest = (cdiv(M, config["ROWS"]),), (out, M, float(eps), N)
    if is_long(config, N):
        launch_long(long_norm_kernel, M, x, weight, bias, *rest, LANES=lanes_of(x, config), PEEL=peel, **config)
    elif peel:
        launch(peeled_norm_kernel, grid, x, weight, bias, *rest, LANES=lanes_of(x, config), **config)
    else:
        launch(kernel, grid, x, weight, *(() if bias is None else (bias,)), *rest, **config)
