"""Activations times q8_0 weights, x·Wᵀ, dequantised in registers, or first into memory if the tokens are many."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from rooflab.errors import RooflabError, unknown
from rooflab.kernels.custom_op import custom_op
from rooflab.kernels.launch import (
    cdiv,
    check_shape,
    check_tensors,
    choose_config,
    launch,
    require,
    target_of,
)
from rooflab.kernels.matmul import multiply
from rooflab.kernels.q8_choice import default_config, fused_config, search_space
from rooflab.kernels.q8_format import BLOCK_BYTES, BLOCK_WEIGHTS, dequantize_q8_0, quantize_q8_0, repack_q8_0
from rooflab.kernels.tiles import launch_tiles, own_work, store_tile, tile_corner, to_load
from rooflab.kernels.workload import (
    Config,
    Draw,
    Exact,
    Inputs,
    Prepared,
    Shape,
    Workload,
    exact_product,
    named,
    shapes,
)

VARIANTS = ("auto", "single_k", "double_k")


@triton.jit
def q8_one_token_kernel(
    x_ptr, quants_ptr, scales_ptr, out_ptr, N, K,
    ROWS: tl.constexpr, HALVES: tl.constexpr,
):  # fmt: skip
    """One token leaves a matrix core nearly empty, so this streams the weights through the vector unit."""
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    starts = quants_ptr + tl.minimum(rows, N - 1).to(tl.int64)[None, :, None] * K
    total = tl.zeros((HALVES, ROWS), tl.float32)
    for first in range(0, K // 16, HALVES):
        # A thread takes half a block of each row: one 128-bit load, under one scale.
        halves = first + tl.arange(0, HALVES)[:, None]
        inside, cols = halves < K // 16, halves[:, :, None] * 16
        quants = tl.load(starts + cols + tl.arange(0, 16)[None, None, :], mask=inside[:, :, None])
        scale_ptrs = scales_ptr + (halves // 2).to(tl.int64) * N + rows[None, :]
        scales = tl.load(scale_ptrs, mask=inside & (rows[None, :] < N), other=0)
        # 16 activations are two loads. Splitting the quants to match keeps every value in its thread.
        low, high = quants.reshape(HALVES, ROWS, 2, 8).permute(0, 1, 3, 2).split()
        x_ptrs = x_ptr + cols + tl.arange(0, 8)[None, None, :]
        x_low = tl.load(x_ptrs, mask=inside[:, :, None], other=0).to(tl.float32)
        x_high = tl.load(x_ptrs + 8, mask=inside[:, :, None], other=0).to(tl.float32)
        total += tl.sum(low.to(tl.float32) * x_low + high.to(tl.float32) * x_high, 2) * scales.to(tl.float32)
    tl.store(out_ptr + rows, tl.sum(total, 0), mask=rows < N)


@triton.jit
def _pair_steps(tile):
    """Reorder K so that the 8 values a lane feeds to one WMMA v2 lie beside the 8 it feeds to the next."""
    ROWS: tl.constexpr = tile.shape[0]
    return tile.reshape(ROWS, tile.shape[1] // 32, 2, 2, 8).permute(0, 1, 3, 2, 4).reshape(ROWS, tile.shape[1])


@triton.jit(do_not_specialize=["whole", "cut", "share"])
def q8_matmul_kernel(
    x_ptr, quants_ptr, scales_ptr, DOUBLE_K: tl.constexpr, out_ptr, stride_t, stride_n,
    parts_ptr, T, N, K, whole, cut, share, EVEN_K: tl.constexpr, XCDS: tl.constexpr, INDEX: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, GROUP_M: tl.constexpr,
    WEIGHTS_LEFT: tl.constexpr = False,
):  # fmt: skip
    """WEIGHTS_LEFT sums the transpose, W·xᵀ, which spares the dequantised weights a trip through LDS."""
    tile, first, steps, slot = own_work(parts_ptr, whole, cut, share, K, BLOCK_K, XCDS)
    row, col = tile_corner(tile, T, N, BLOCK_M, BLOCK_N, GROUP_M, INDEX)
    tokens, cols = row + tl.arange(0, BLOCK_M), col + tl.arange(0, BLOCK_N)
    # A scale is loaded for each RUN of weights. Hopper prefetches the scales only if each thread has two.
    RUN: tl.constexpr = min(32, BLOCK_K // 4) if WEIGHTS_LEFT else 32
    ks, blocks = tl.arange(0, BLOCK_K)[None, :], tl.arange(0, BLOCK_K // RUN)[None, :] * RUN // 32
    x_rows, x_mask = to_load(tokens[:, None], T)
    x_mask = x_mask if BLOCK_M <= 64 else True  # A taller tile has many tokens, for which the mask only costs time.
    x_offsets, quant_offsets = x_rows * K + ks, (cols % N)[:, None] * K + ks
    total = tl.zeros((BLOCK_N, BLOCK_M) if WEIGHTS_LEFT else (BLOCK_M, BLOCK_N), tl.float32)
    for step in range(steps):
        k = tl.cast(first, INDEX) + step * BLOCK_K
        left = BLOCK_K if EVEN_K else K - k
        scales = tl.load(scales_ptr + ((k // 32 + blocks) * N + (cols % N)[:, None]), mask=32 * blocks < left, other=0)
        quants = tl.load(quants_ptr + k + quant_offsets, mask=ks < left, other=0)
        x = tl.load(x_ptr + k + x_offsets, mask=x_mask & (ks < left), other=0)
        if DOUBLE_K:
            quants, x = _pair_steps(quants), _pair_steps(x)
        scales = scales[:, :, None].broadcast_to(BLOCK_N, BLOCK_K // RUN, RUN).reshape(BLOCK_N, BLOCK_K)
        weights = (quants.to(tl.float32) * scales.to(tl.float32)).to(x.dtype)
        if WEIGHTS_LEFT:
            # The `where` compiles to nothing, but makes the product finish within its step. Triton 3.6 would otherwise
            # overwrite the weights' registers while Hopper still reads them.
            total = tl.where(step < steps, tl.dot(weights, x.T, total), 0.0)
        else:
            total = tl.dot(x, weights.T, total)
    total = total.T if WEIGHTS_LEFT else total
    store_tile(out_ptr, stride_t, stride_n, parts_ptr, slot, total, tokens[:, None], cols[None, :], T, N)


@triton.jit
def dequantize_kernel(quants_ptr, scales_ptr, out_ptr, N, K, ROWS: tl.constexpr, COLS: tl.constexpr):
    """Writes the weights out as [N, K], for a plain product."""
    across = tl.cdiv(K, COLS)
    row, col = (tl.program_id(0) // across).to(tl.int64) * ROWS, tl.program_id(0) % across * COLS
    rows, cols = tl.arange(0, ROWS)[:, None], col + tl.arange(0, COLS)[None, :]
    offsets, inside = rows * K + cols, (row + rows < N) & (cols < K)
    quants = tl.load(quants_ptr + row * K + offsets, mask=inside)
    blocks = col // 32 + tl.arange(0, COLS // 32)[None, :]
    scales = tl.load(scales_ptr + row + (blocks * N + rows), mask=(row + rows < N) & (blocks < K // 32))
    scales = scales[:, :, None].broadcast_to(ROWS, COLS // 32, 32).reshape(ROWS, COLS)
    tl.store(out_ptr + row * K + offsets, quants.to(tl.float32) * scales.to(tl.float32), mask=inside)


def _output(x: torch.Tensor, quants: torch.Tensor, scales: torch.Tensor, variant: str) -> torch.Tensor:
    name = "q8_matmul"
    check_tensors(name, "x quants scales", x, quants, scales, alike=1)
    if variant not in VARIANTS:
        raise unknown("q8_matmul variant", variant, VARIANTS)
    require(x.dtype != torch.float32, name, "x must be float16 or bfloat16, not float32")
    repacked = quants.dtype == torch.int8 and quants.ndim == 2 and scales.dtype == torch.float16
    require(repacked, name, "needs int8 quants [N, K] and float16 scales, as rooflab.ops.repack_q8_0 gives them")
    (N, K), tokens = quants.shape, x.shape[:-1]
    if K == 0 or K % BLOCK_WEIGHTS:
        raise RooflabError(f"{name}: K must be a positive multiple of {BLOCK_WEIGHTS}, not {K}")
    check_shape(name, "x", x, *tokens, K)
    check_shape(name, "scales", scales, N, K // BLOCK_WEIGHTS)
    return x.new_empty(*tokens, N)


def _dequantize_first(
    x: torch.Tensor, quants: torch.Tensor, scales: torch.Tensor, variant: str = "auto"
) -> torch.Tensor:
    return F.linear(x, dequantize_q8_0(quants, scales, x.dtype))


@custom_op("Tensor x, Tensor quants, Tensor scales, str variant", _output, _dequantize_first, autocast=("x",))
def q8_matmul(
    x: torch.Tensor, quants: torch.Tensor, scales: torch.Tensor, variant: str = "auto", *, config: Config | None = None
) -> torch.Tensor:
    """x[..., K] times the transposed weights whose quants[N, K] and scales[N, K/32] came from `repack_q8_0`.

    `variant` is `single_k`, `double_k` (K reordered so that one load feeds two WMMA v2 steps) or `auto`.
    Only `auto` may dequantise all the weights first, which takes scratch memory.
    """
    out = _output(x, quants, scales, variant)
    if out.numel() == 0:
        return out
    N, K = quants.shape
    T, target = out.numel() // N, target_of(x)
    tensors = (x.contiguous(), quants.contiguous(), scales if scales.stride() == (1, N) else scales.T.contiguous())
    rule = default_config if variant == "auto" else fused_config
    config = config or choose_config("q8_matmul", {"T": T, "N": N, "K": K}, x, rule, variant == "auto")
    if config.get("DEQUANTIZE_FIRST"):
        weights = x.new_empty(N, K)
        launch(dequantize_kernel, (cdiv(N, 16) * cdiv(K, 256),), *tensors[1:], weights, N, K, ROWS=16, COLS=256)
        return multiply(tensors[0].view(T, K), weights.T, out)
    if T == 1:
        launch(q8_one_token_kernel, (cdiv(N, config["ROWS"]),), *tensors, out, N, K, **config)
        return out
    double_k = target.architecture.wmma_version == 2 if variant == "auto" else variant == "double_k"
    launch_tiles(q8_matmul_kernel, (*tensors, double_k), out, (N, 1), T, N, K, max(T, N) * K, config)
    return out


def _draw_inputs(s: Shape, draw: Draw) -> Inputs:
    quants, scales = repack_q8_0(quantize_q8_0(draw.normal(s["N"], s["K"], scale=0.02)))
    return {"x": draw.normal(s["T"], s["K"]), "quants": quants, "scales": scales}


def _reference(x: torch.Tensor, quants: torch.Tensor, scales: torch.Tensor, variant: str = "auto") -> Exact:
    return exact_product(x.double(), dequantize_q8_0(quants, scales).double().T)


WORKLOAD = Workload(
    name="q8_matmul",
    launcher=q8_matmul,
    sizes=named(
        "T N K", tiny=(16, 128, 128), small=(64, 512, 1024), medium=(256, 2048, 4096), large=(512, 4096, 14336),
        decode=(1, 4096, 14336), batch=(16, 4096, 14336),
    ),
    edge_sizes=shapes("T N K", (1, 1023, 4128), (2, 129, 96), (257, 1025, 2080), (1, 1, 32)),
    check_sizes=shapes("T N K", (16, 128, 128), (1, 13, 4128), (70, 33, 96), (3, 17, 2080), (1, 1, 32)),
    draw_inputs=_draw_inputs,
    reference=_reference,
    baselines={
        "16-bit weights": Prepared(
            lambda x, weights: F.linear(x, weights),
            lambda x, quants, scales: {"x": x, "weights": dequantize_q8_0(quants, scales, x.dtype)},
        ),
    },
    compilable=_dequantize_first,
    flops=lambda s: 2 * s["T"] * s["N"] * s["K"],
    bytes=lambda s, e: s["N"] * s["K"] // BLOCK_WEIGHTS * BLOCK_BYTES + s["T"] * (s["K"] + s["N"]) * e,
    search_space=search_space,
    stress={"x": 500},
    dtypes=("bf16", "fp16"),
    options=({"variant": "single_k"}, {"variant": "double_k"}),
    sliced=("x",),
    uses_matrix_cores=True,
)  # fmt: skip
