"""C = A·B, accumulated in fp32."""

import torch
import triton
import triton.language as tl

from rooflab.errors import RooflabError
from rooflab.hardware.target import Target
from rooflab.kernels.custom_op import custom_op
from rooflab.kernels.launch import (
    check_tensors,
    choose_config,
    has_triton,
    with_matrix_options,
)
from rooflab.kernels.tile_choice import quickest, tiles_for, tiles_to_try, with_splits
from rooflab.kernels.tiles import INT32_ELEMENTS, is_aligned, launch_tiles, own_work, store_tile, tile_corner, to_load
from rooflab.kernels.workload import (
    Config,
    Draw,
    Inputs,
    Shape,
    Workload,
    exact_product,
    named,
    shapes,
)


@triton.jit(do_not_specialize=["whole", "cut", "share"])
def matmul_kernel(
    a_ptr, b_ptr, stride_am, stride_ak, stride_bk, stride_bn, c_ptr, stride_cm, stride_cn,
    parts_ptr, M, N, K, whole, cut, share, EVEN_K: tl.constexpr, XCDS: tl.constexpr, INDEX: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, GROUP_M: tl.constexpr,
):  # fmt: skip
    tile, first, steps, slot = own_work(parts_ptr, whole, cut, share, K, BLOCK_K, XCDS)
    row, col = tile_corner(tile, M, N, BLOCK_M, BLOCK_N, GROUP_M, INDEX)
    rows, cols = row + tl.arange(0, BLOCK_M)[:, None], col + tl.arange(0, BLOCK_N)[None, :]
    a_rows, a_mask = to_load(rows, M)
    b_cols, b_mask = to_load(cols, N)
    ks = tl.arange(0, BLOCK_K).to(INDEX)
    a_offsets, b_offsets = a_rows * stride_am + ks[None, :] * stride_ak, ks[:, None] * stride_bk + b_cols * stride_bn
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for step in range(steps):
        k = tl.cast(first + step * BLOCK_K, INDEX)
        inside = ks < (BLOCK_K if EVEN_K else K - k)
        a = tl.load(a_ptr + k * stride_ak + a_offsets, mask=a_mask & inside[None, :], other=0)
        b = tl.load(b_ptr + k * stride_bk + b_offsets, mask=b_mask & inside[:, None], other=0)
        # "ieee" only matters to fp32, which gfx942 and NVIDIA would otherwise cut to ten mantissa bits.
        total = tl.dot(a, b, total, input_precision="ieee")
    store_tile(c_ptr, stride_cm, stride_cn, parts_ptr, slot, total, rows, cols, M, N)


def default_config(target: Target, shape: Shape, dtype: torch.dtype, largest: bool = True) -> Config:
    M, N, K = shape["M"], shape["N"], shape["K"]
    config = quickest(target, with_splits(target, tiles_for(target, M, dtype, largest), M, N, K), M, N, K)
    # Eight warps hide the largest tile's loads. They just fit their registers: not with a split, masks or Triton 3.7.
    is_largest = config["BLOCK_M"] == config["BLOCK_N"] == 256 and "SPLIT_K" not in config
    return config | {"num_warps": 8} if is_largest and K % 64 == N % 16 == 0 and has_triton("3.8") else config


def _awkward_config(target: Target, shape: Shape, dtype: torch.dtype) -> Config:
    """For operands that are unaligned, or an A that is stored by columns."""
    return default_config(target, shape, dtype, largest=False)


def search_space(target: Target, shape: Shape, dtype: torch.dtype) -> list[Config]:
    M, N, K = shape["M"], shape["N"], shape["K"]
    return with_matrix_options(target, with_splits(target, tiles_to_try(target, M, dtype), M, N, K))


def _output(A: torch.Tensor, B: torch.Tensor) -> torch.Tensor:
    check_tensors("matmul", "A B", A, B)
    left, right = A.shape, B.shape
    if not left or len(right) != 2 or left[-1] != right[0]:
        raise RooflabError(f"matmul: needs A[..., K] and B[K, N], not {tuple(left)} and {tuple(right)}")
    *tokens, _ = left
    return A.new_empty(*tokens, right[1])


def multiply(A: torch.Tensor, B: torch.Tensor, C: torch.Tensor, config: Config | None = None) -> torch.Tensor:
    """Fill the contiguous C[..., N] with A[M, K] times B[K, N]."""
    (M, K), N, (stride_am, stride_ak), (stride_bk, stride_bn) = A.shape, B.shape[1], A.stride(), B.stride()
    reach = max(M * stride_am + K * stride_ak, K * stride_bk + N * stride_bn)
    if not config:
        shape = {"M": M, "N": N, "K": K} if stride_bn == 1 else {"M": M, "N": N, "K": K, "NT": 1}
        config = choose_config("matmul", shape, A, default_config, stride_ak == 1 and 1 in (stride_bk, stride_bn))
        # CDNA4's largest tile would spill, and with 64-bit offsets so would the next, at its usual depth.
        if config["BLOCK_M"] == 256 and not (stride_ak == 1 and is_aligned(A) and is_aligned(B)):
            config = choose_config("matmul", shape, A, _awkward_config, tunable=False)
            config = config | {"BLOCK_K": 32} if reach >= INT32_ELEMENTS else config
    m, n, strides = config["BLOCK_M"], config["BLOCK_N"], (N, 1)
    operands = (A, B, stride_am, stride_ak, stride_bk, stride_bn)
    # Few tokens go on the right, as Cᵀ = Bᵀ·Aᵀ: a matrix instruction may be narrow, but on Hopper is 64 high.
    if m < 64 <= n:
        operands, strides = (B, A, stride_bn, stride_bk, stride_ak, stride_am), (1, N)
        M, N, config = N, M, config | {"BLOCK_M": n, "BLOCK_N": m}
    launch_tiles(matmul_kernel, operands, C, strides, M, N, K, reach, config)
    return C


@custom_op("Tensor A, Tensor B", _output, torch.matmul, autocast=("A", "B"))
def matmul(A: torch.Tensor, B: torch.Tensor, *, config: Config | None = None) -> torch.Tensor:
    """A[..., K] times B[K, N], with any strides: a linear layer is `matmul(x, w.T)`. fp32 keeps its full precision."""
    C = _output(A, B)
    if A.numel() == 0 or C.numel() == 0:
        return C.zero_()
    return multiply(A if A.ndim == 2 else A.reshape(-1, A.shape[-1]), B, C, config)


def _draw_inputs(s: Shape, draw: Draw) -> Inputs:
    """With the axis NT, B is the transpose of a weight [N, K]."""
    A = draw.normal(s["M"], s["K"])
    return {"A": A, "B": draw.normal(s["N"], s["K"]).T if "NT" in s else draw.normal(s["K"], s["N"])}


WORKLOAD = Workload(
    name="matmul",
    launcher=matmul,
    sizes=named(
        "M N K", tiny=(128, 128, 128), small=(512, 512, 512), medium=(1024, 1024, 1024), large=(2048, 2048, 2048),
        xlarge=(4096, 4096, 4096), tall=(8192, 1024, 1024), wide=(1024, 8192, 1024), deep_k=(1024, 1024, 8192),
        llm_qkv=(4096, 4096, 512), llm_mlp=(4096, 11008, 4096),
    ),
    edge_sizes=shapes("M N K", (1023, 1023, 1023), (4097, 4097, 512), (1537, 1537, 1537), (1, 1, 1), (2100, 2104, 200)),
    check_sizes=shapes("M N K NT", (64, 64, 64), (130, 70, 100), (3, 17, 2049), (270, 400, 64, 1), (1, 1, 1)),
    optional_axes=("NT",),
    draw_inputs=_draw_inputs,
    reference=lambda A, B: exact_product(A.double(), B.double()),
    baselines={"torch.matmul": lambda A, B: A @ B},
    flops=lambda s: 2 * s["M"] * s["N"] * s["K"],
    bytes=lambda s, e: (s["M"] * s["K"] + s["K"] * s["N"] + s["M"] * s["N"]) * e,
    search_space=search_space,
    stress={"A": 8, "B": 8},
    sliced=("A",),
    uses_matrix_cores=True,
)  # fmt: skip
