"""softmax(Q·Kᵀ·scale)·V a tile at a time, with a running maximum and sum, so that no S×S matrix is stored."""

import math
import os
from collections.abc import Callable

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch.nn.attention import SDPBackend, sdpa_kernel

from rooflab.errors import RooflabError
from rooflab.hardware.target import current_target
from rooflab.kernels.attention_choice import default_config, search_space
from rooflab.kernels.custom_op import custom_op
from rooflab.kernels.launch import (
    cdiv,
    check_shape,
    check_tensors,
    choose_config,
    launch,
    power_of_two,
    require,
)
from rooflab.kernels.rows import LOWEST
from rooflab.kernels.tiles import is_aligned
from rooflab.kernels.workload import (
    FP32_UNIT,
    Config,
    Draw,
    Exact,
    Inputs,
    Shape,
    Workload,
    named,
    shapes,
    smallest,
)

LARGEST_HEAD = 256


@triton.jit
def _head_and_block(heads, blocks, together):
    """Heads run `together` at a time, so that their K and V fit in L2.

    The last blocks go first: they see the most keys, which leaves short ones to fill the end. Consecutive programs
    take different heads, which gives each XCD its own.
    """
    first, within = tl.program_id(0) // (together * blocks) * together, tl.program_id(0) % (together * blocks)
    together = tl.minimum(heads - first, together)
    return (first + within % together).to(tl.int64), blocks - 1 - within // together


@triton.jit(do_not_specialize=["heads", "together", "S", "SK"])
def attention_kernel(
    q_ptr, k_ptr, v_ptr, out_ptr, heads, together, S, SK, scale,
    stride_qb, stride_qh, stride_qs, stride_kb, stride_kh, stride_ks, stride_vb, stride_vh, stride_vs,
    HKV, GROUP, D: tl.constexpr, BLOCK_D: tl.constexpr, CAUSAL: tl.constexpr, SPLIT: tl.constexpr,
    CDNA: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    """The GROUP query heads that share a KV head are rows of one tile, so K and V are read once for them all."""
    head, block = _head_and_block(heads, tl.cdiv(S * GROUP, BLOCK_M), together)
    rows, dims = block * BLOCK_M + tl.arange(0, BLOCK_M)[:, None], tl.arange(0, BLOCK_D)[None, :]
    token, member = rows // GROUP, rows % GROUP
    q_ptr += head // HKV * stride_qb + (head % HKV * GROUP + member) * stride_qh
    k_ptr += head // HKV * stride_kb + head % HKV * stride_kh
    v_ptr += head // HKV * stride_vb + head % HKV * stride_vh
    q = tl.load(q_ptr + (token * stride_qs + dims), mask=(token < S) & (dims < D), other=0)

    last_key, seen_by_all, start, stop = SK - 1, SK, 0, SK
    if CAUSAL:
        last_key, seen_by_all = token + SK - S, block * BLOCK_M // GROUP + SK - S + 1
        stop = tl.minimum((block * BLOCK_M + BLOCK_M - 1) // GROUP + SK - S + 1, SK)
    if SPLIT:
        share = tl.cdiv(stop, tl.num_programs(1) * BLOCK_N) * BLOCK_N
        start, stop = tl.program_id(1) * share, tl.minimum(tl.program_id(1) * share + share, stop)
    total = tl.zeros((BLOCK_M, BLOCK_D), tl.float32)
    peak, weight = tl.full((BLOCK_M,), LOWEST, tl.float32), tl.zeros((BLOCK_M,), tl.float32)
    keys = tl.arange(0, BLOCK_N)
    for first in range(start, tl.maximum(stop, start + 1), BLOCK_N):  # A loop that is known to run compiles better.
        exists = (keys[:, None] < SK - first) & (dims < D)
        k = tl.load(k_ptr + first * stride_ks + (keys[:, None] * stride_ks + dims), mask=exists, other=0)
        scores = tl.dot(q, k.T)
        # In a tile this narrow, the branch around the mask comes right after the last MFMA, and Triton 3.9 leaves out
        # the wait states that its result needs on that side.
        if (CDNA and min(BLOCK_M, BLOCK_N) == 16) or first + BLOCK_N > seen_by_all:
            scores = tl.where(keys[None, :] <= last_key - first, scores, -float("inf"))
        # `scale` includes log2(e), so that each weight is one fused multiply-add and one exp2.
        top = tl.max(scores, 1) * scale
        # CDNA2's MFMA flushes fp16's subnormals. Weights of up to 2¹⁰ keep the small ones clear of that.
        higher = tl.maximum(peak, top - 10 if q.dtype == tl.float16 else top)
        p, shrink = tl.exp2(scores * scale - higher[:, None]), tl.exp2(peak - higher)
        peak, weight = higher, weight * shrink + tl.sum(p, 1)
        v = tl.load(v_ptr + first * stride_vs + (keys[:, None] * stride_vs + dims), mask=exists, other=0)
        total = tl.dot(p.to(v.dtype), v, total * shrink[:, None])

    # Adding this 0 has the rows worked out anew. Otherwise they would take up registers all through the loop.
    rows += tl.program_id(2)
    query, inside = (head * GROUP + rows % GROUP) * S + rows // GROUP, (rows < S * GROUP) & (dims < D)
    if SPLIT:
        out_ptr += (query * tl.num_programs(1) + tl.program_id(1)) * (BLOCK_D + 16)
        tl.store(out_ptr + dims, total, mask=inside)
        tl.store(out_ptr + BLOCK_D, peak[:, None], mask=rows < S * GROUP)
        tl.store(out_ptr + BLOCK_D + 1, weight[:, None], mask=rows < S * GROUP)
    else:
        tl.store(out_ptr + query * D + dims, total * (1 / weight)[:, None], mask=inside)


@triton.jit(do_not_specialize=["split"])
def join_keys_kernel(parts_ptr, out_ptr, split, D: tl.constexpr, BLOCK_D: tl.constexpr, PARTS: tl.constexpr):
    """One query's parts, each a sum of weighted values followed by its maximum and its sum of weights."""
    query, parts, dims = tl.program_id(0).to(tl.int64), tl.arange(0, PARTS)[:, None], tl.arange(0, BLOCK_D)
    parts_ptr += (query * split + parts) * (BLOCK_D + 16)
    peaks = tl.load(parts_ptr + BLOCK_D, mask=parts < split, other=LOWEST)
    weights = tl.load(parts_ptr + BLOCK_D + 1, mask=parts < split, other=0)
    totals = tl.load(parts_ptr + dims[None, :], mask=(parts < split) & (dims[None, :] < D), other=0)
    shrink = tl.exp2(peaks - tl.max(peaks))
    tl.store(out_ptr + query * D + dims, tl.sum(totals * shrink, 0) / tl.sum(weights * shrink), mask=dims < D)


def _output(Q: torch.Tensor, K: torch.Tensor, V: torch.Tensor, causal: bool, sm_scale: float | None) -> torch.Tensor:
    name = "flash_attention"
    check_tensors(name, "Q K V", Q, K, V)
    require(Q.dtype != torch.float32, name, "takes float16 or bfloat16, not float32")
    require(Q.ndim == K.ndim == 4, name, "Q, K and V must each have the axes [B, H, S, D]")
    (B, H, S, D), (_, HKV, SK, _) = Q.shape, K.shape
    if not 0 < D <= LARGEST_HEAD:
        raise RooflabError(f"{name}: the head size must be from 1 to {LARGEST_HEAD}, not {D}")
    if HKV == 0 or H % HKV:
        raise RooflabError(f"{name}: {HKV} KV heads do not divide {H} query heads")
    if S > SK and (causal or SK == 0):
        raise RooflabError(f"{name}: with {S} queries and only {SK} keys, the first query would see no key")
    require(S * D < 2**30 and SK * D < 2**30, name, "one head must hold fewer than 2^30 elements")
    check_shape(name, "K", K, B, HKV, SK, D)
    check_shape(name, "V", V, B, HKV, SK, D)
    return torch.empty_like(Q, memory_format=torch.contiguous_format)


def _eager(
    Q: torch.Tensor, K: torch.Tensor, V: torch.Tensor, causal: bool = True, sm_scale: float | None = None
) -> torch.Tensor:
    """SDPA's `is_causal` aligns the first query with the first key, so fewer queries than keys need a mask."""
    S, SK = Q.shape[2], K.shape[2]
    mask = Q.new_ones(S, SK, dtype=torch.bool).tril(SK - S) if causal and 1 < S < SK else None
    square, grouped = bool(causal and S == SK), bool(K.shape[1] != Q.shape[1])
    return F.scaled_dot_product_attention(Q, K, V, mask, is_causal=square, scale=sm_scale, enable_gqa=grouped)


def _readable(x: torch.Tensor) -> torch.Tensor:
    """The kernel takes any strides that keep a token's values together, and a head within 32-bit offsets."""
    _, _, stride_s, stride_d = x.stride()
    return x if stride_d == 1 and (x.shape[2] + 256) * stride_s < 2**31 else x.contiguous()


def _loads_cheaply(x: torch.Tensor) -> bool:
    """With 128-bit loads and 32-bit offsets. Triton gives AMD's buffer loads only to a storage of under 2 GiB."""
    return is_aligned(x) and x.untyped_storage().nbytes() < 2**31


@custom_op("Tensor Q, Tensor K, Tensor V, bool causal, float? sm_scale", _output, _eager, autocast=("Q", "K", "V"))
def flash_attention(
    Q: torch.Tensor, K: torch.Tensor, V: torch.Tensor, causal: bool = True, sm_scale: float | None = None,
    *, config: Config | None = None,
) -> torch.Tensor:  # fmt: skip
    """Attention of Q[B, H, S, D] over K and V[B, HKV, SK, D], where HKV divides H.

    It is causal by default, unlike SDPA, and the last query then sees the last key, as it does when decoding.
    """
    out = _output(Q, K, V, causal, sm_scale)
    if out.numel() == 0:
        return out
    (B, H, S, D), (_, HKV, SK, _) = Q.shape, K.shape
    scale = D**-0.5 if sm_scale is None else float(sm_scale)
    if scale <= 0:  # The kernel scales after it takes the maximum, which only a positive scale leaves in place.
        Q, scale = (-Q, -scale) if scale else (Q * 0, 1.0)
    Q, K, V = _readable(Q), _readable(K), _readable(V)
    if not config:
        shape = {"B": B, "H": H, "S": S, "D": D}
        if HKV != H:
            shape["HKV"] = HKV
        if SK != S:
            shape["SK"] = SK
        config = choose_config("flash_attention", shape, Q, default_config, causal or S == 1)
        if config["BLOCK_M"] == 256 and not all(map(_loads_cheaply, (Q, K, V))):
            config = config | {"BLOCK_N": 32}  # CDNA4's largest tile would spill.
    config = dict(config)
    split, block_d = config.pop("SPLIT_KEYS", 1), max(16, power_of_two(D))
    parts = out if split == 1 else out.new_empty(B * H * S * split * (block_d + 16), dtype=torch.float32)
    together = min(8 * max(1, 2**19 // (SK * D)), B * HKV)
    launch(
        attention_kernel, (B * HKV * cdiv(S * H // HKV, config["BLOCK_M"]), split),
        Q, K, V, parts, B * HKV, together, S, SK, scale * math.log2(math.e),
        *Q.stride()[:3], *K.stride()[:3], *V.stride()[:3], HKV, H // HKV, D, block_d, bool(causal), split > 1,
        current_target().architecture.is_cdna, **config,
    )  # fmt: skip
    if split > 1:
        launch(join_keys_kernel, (B * H * S,), parts, out, split, D, block_d, max(8, power_of_two(split)))
    return out


def _reference(
    Q: torch.Tensor, K: torch.Tensor, V: torch.Tensor, causal: bool = True, sm_scale: float | None = None
) -> Exact:
    B, H, S, D = Q.shape
    scale = D**-0.5 if sm_scale is None else sm_scale
    q = Q.double().flatten(0, 1) * scale
    k, v = (tensor.double().repeat_interleave(H // K.shape[1], 1).flatten(0, 1) for tensor in (K, V))
    value, spread, floor = torch.empty_like(q), torch.empty_like(q), torch.empty_like(q)
    SK = K.shape[2]
    last_keys, step = torch.arange(SK - S, SK, device=Q.device), max(1, 2**25 // (B * H * SK))
    for start in range(0, S, step):
        rows, keys = slice(start, start + step), slice(start + step + SK - S if causal else SK)
        scores = q[:, rows] @ k[:, keys].mT
        hidden = (torch.arange(SK, device=Q.device)[keys] > last_keys[rows, None]) & causal
        p = scores.masked_fill(hidden, -math.inf).softmax(-1)
        value[:, rows] = p @ v[:, keys]
        # P is rounded to 16 bits, and so may scores of ordinary size be; large ones may not.
        spread[:, rows] = ((p * (1 + scores.abs()).clamp(max=4)).square() @ v[:, keys].square()).sqrt()
        floor[:, rows] = p @ v[:, keys].abs()
    score_error = 16 * FP32_UNIT * (1 + q.norm(dim=-1, keepdim=True) * k.norm(dim=-1).amax(-1)[:, None, None])
    floor = floor * score_error + 4 * smallest(Q.dtype) * v.norm(dim=1, keepdim=True)
    return Exact(value.view(Q.shape), spread.view(Q.shape), floor.view(Q.shape))


def _sdpa(backend: SDPBackend) -> Callable[..., torch.Tensor]:
    def attend(
        Q: torch.Tensor, K: torch.Tensor, V: torch.Tensor, causal: bool = True, sm_scale: float | None = None
    ) -> torch.Tensor:
        # On several Radeons torch offers its fused attention only if this is set.
        os.environ.setdefault("TORCH_ROCM_AOTRITON_ENABLE_EXPERIMENTAL", "1")
        with sdpa_kernel(backend):
            return _eager(Q, K, V, causal, sm_scale)

    return attend


def _draw_inputs(s: Shape, draw: Draw) -> Inputs:
    kv = (s["B"], s.get("HKV", s["H"]), s.get("SK", s["S"]), s["D"])
    return {"Q": draw.normal(s["B"], s["H"], s["S"], s["D"]), "K": draw.normal(*kv), "V": draw.normal(*kv)}


WORKLOAD = Workload(
    name="flash_attention",
    launcher=flash_attention,
    sizes=named(
        "B H S D HKV", tiny=(1, 4, 64, 64), small=(2, 8, 256, 64), medium=(2, 16, 512, 64), large=(2, 32, 1024, 64),
        xlarge=(2, 32, 2048, 64), long=(1, 32, 4096, 64), gqa=(2, 32, 1024, 128), llm_7b=(1, 32, 2048, 128),
        llama3_8b=(2, 32, 1024, 128, 8),
    ),
    optional_axes=("HKV", "SK"),
    edge_sizes=shapes("B H S D HKV", (1, 8, 127, 64), (1, 8, 1023, 64), (3, 5, 333, 128), (1, 1, 1, 64)),
    check_sizes=shapes(
        "B H S D HKV SK", (1, 2, 64, 64), (2, 3, 150, 64), (1, 4, 37, 80, 2, 90), (1, 3, 1, 128, 1, 1100), (1, 1, 1, 64)
    ),
    draw_inputs=_draw_inputs,
    reference=_reference,
    baselines={
        "SDPA flash": _sdpa(SDPBackend.FLASH_ATTENTION),
        "SDPA cuDNN": _sdpa(SDPBackend.CUDNN_ATTENTION),
        "SDPA efficient": _sdpa(SDPBackend.EFFICIENT_ATTENTION),
    },
    # Causal: of the 4·D FLOPs for each query and key, those of half an S×S square are left out.
    flops=lambda s: 2 * s["B"] * s["H"] * s["S"] * (2 * s.get("SK", s["S"]) - s["S"]) * s["D"],
    bytes=lambda s, e: 2 * s["B"] * (s["H"] * s["S"] + s.get("HKV", s["H"]) * s.get("SK", s["S"])) * s["D"] * e,
    search_space=search_space,
    stress={"Q": 8, "K": 8, "V": 1000},
    dtypes=("bf16", "fp16"),
    options=({"causal": False}, {"sm_scale": 0.3}),
    sliced=("Q", "K", "V"),
    uses_matrix_cores=True,
)  # fmt: skip
