"""Rotary position embedding: each pair (x₀, x₁) becomes (x₀·cos − x₁·sin, x₀·sin + x₁·cos)."""

import torch
import triton
import triton.language as tl

from rooflab.hardware.target import Target
from rooflab.kernels.custom_op import custom_op
from rooflab.kernels.launch import (
    cdiv,
    check_tensors,
    check_weight,
    choose_config,
    launch,
    power_of_two,
    require,
)
from rooflab.kernels.workload import (
    Config,
    Draw,
    Exact,
    Inputs,
    Shape,
    Workload,
    combinations,
    named,
    shapes,
    smallest,
)


@triton.jit
def rotary_kernel(
    x_ptr, cos_ptr, sin_ptr, out_ptr, heads, H, pairs, stride_b, stride_h,
    D: tl.constexpr, GAP: tl.constexpr, INTERLEAVED: tl.constexpr, HEADS: tl.constexpr, PAIRS: tl.constexpr,
):  # fmt: skip
    """A head is S·D/2 pairs, in the order of cos and sin. In x, GAP elements lie between one token and the next."""
    blocks = tl.cdiv(pairs, PAIRS)
    head, first = tl.program_id(0) // blocks * HEADS + tl.arange(0, HEADS)[:, None], tl.program_id(0) % blocks * PAIRS
    x_ptr += (head // H).to(tl.int64) * stride_b + (head % H).to(tl.int64) * stride_h
    out_ptr += head.to(tl.int64) * pairs * 2
    angles = first + tl.arange(0, PAIRS)[None, :]
    cos = tl.load(cos_ptr + angles, mask=angles < pairs).to(tl.float32)
    sin = tl.load(sin_ptr + angles, mask=angles < pairs).to(tl.float32)
    if INTERLEAVED:
        # One wide load, split in registers: loading even and odd elements apart would move 16 bits at a time.
        at = 2 * first + tl.arange(0, 2 * PAIRS)[None, :]
        inside = (head < heads) & (at < 2 * pairs)
        x0, x1 = tl.load(x_ptr + (at + at // D * GAP), mask=inside).to(tl.float32).reshape(HEADS, PAIRS, 2).split()
        turned = tl.join(x0 * cos - x1 * sin, x0 * sin + x1 * cos)
        tl.store(out_ptr + at, turned.reshape(HEADS, 2 * PAIRS), mask=inside)
    else:
        token, inside = angles // (D // 2), (head < heads) & (angles < pairs // (D // 2) * (D // 2))
        at = angles + token * (D // 2)
        x0 = tl.load(x_ptr + (at + token * GAP), mask=inside).to(tl.float32)
        x1 = tl.load(x_ptr + (at + token * GAP) + D // 2, mask=inside).to(tl.float32)
        tl.store(out_ptr + at, x0 * cos - x1 * sin, mask=inside)
        tl.store(out_ptr + at + D // 2, x0 * sin + x1 * cos, mask=inside)


def default_config(target: Target, shape: Shape, dtype: torch.dtype) -> Config:
    """A thread takes one 128-bit load of cos, and turns several heads by it."""
    most = 4 * 8 * target.wave_size
    pairs = min(max(16, power_of_two(shape["S"] * shape["D"] // 2)), most)
    return {"HEADS": max(2, most // pairs), "PAIRS": pairs, "num_warps": 4 if target.is_amd else 8}


def _output(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, interleaved: bool) -> torch.Tensor:
    name = "rotary_embedding"
    check_tensors(name, "x cos sin", x, cos, sin, alike=1)
    require(len(shape := x.shape) == 4 and shape[3] % 2 == 0, name, "x must have the axes [B, H, S, D], with an even D")
    _, _, S, D = shape
    require(S * D < 2**30, name, "one head must hold fewer than 2^30 elements")
    check_weight(name, "cos", cos, S, D // 2)
    check_weight(name, "sin", sin, S, D // 2)
    return torch.empty_like(x, memory_format=torch.contiguous_format)


def _pairs(x: torch.Tensor, interleaved: bool) -> tuple[torch.Tensor, ...]:
    return (x[..., 0::2], x[..., 1::2]) if interleaved else x.chunk(2, -1)


def _joined(x0: torch.Tensor, x1: torch.Tensor, interleaved: bool) -> torch.Tensor:
    return torch.stack([x0, x1], -1 if interleaved else -2).flatten(-2)


def _eager(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, interleaved: bool = True) -> torch.Tensor:
    x0, x1 = _pairs(x, interleaved)
    return _joined(x0 * cos - x1 * sin, x0 * sin + x1 * cos, interleaved).to(x.dtype)


@custom_op("Tensor x, Tensor cos, Tensor sin, bool interleaved", _output, _eager)
def rotary_embedding(
    x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, interleaved: bool = True, *, config: Config | None = None
) -> torch.Tensor:
    """x[B, H, S, D] turned by cos and sin[S, D/2], in fp32 and rounded once.

    `interleaved` pairs x[2i] with x[2i + 1], as GPT-J does. Otherwise x[i] pairs with x[i + D/2], as in Llama's
    `rotate_half`.
    """
    out = _output(x, cos, sin, interleaved)
    if out.numel():
        B, H, S, D = x.shape
        stride_b, stride_h, stride_s, stride_d = x.stride()
        if stride_d != 1 or S * stride_s >= 2**30:
            x, stride_b, stride_h, stride_s = x.contiguous(), H * S * D, S * D, D
        gap, pairs = stride_s - D if S > 1 else 0, S * D // 2
        tunable = interleaved and not gap and x.dtype == cos.dtype
        config = config or choose_config(
            "rotary_embedding", {"B": B, "H": H, "S": S, "D": D}, x, default_config, tunable
        )
        launch(
            rotary_kernel, (cdiv(B * H, config["HEADS"]) * cdiv(pairs, config["PAIRS"]),),
            x, cos.contiguous(), sin.contiguous(), out, B * H, H, pairs, stride_b, stride_h, D, gap, bool(interleaved),
            **config,
        )  # fmt: skip
    return out


def _reference(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, interleaved: bool = True) -> Exact:
    wide, c, s = x.double(), cos.double(), sin.double()
    x0, x1 = _pairs(wide, interleaved)
    products = _joined((x0 * c).hypot(x1 * s), (x0 * s).hypot(x1 * c), interleaved)
    return Exact(_eager(wide, c, s, interleaved), products / 2, smallest(x.dtype))


def _draw_inputs(s: Shape, draw: Draw) -> Inputs:
    angles = draw.normal(s["S"], s["D"] // 2, scale=3)
    return {"x": draw.normal(s["B"], s["H"], s["S"], s["D"]), "cos": angles.cos(), "sin": angles.sin()}


WORKLOAD = Workload(
    name="rotary_embedding",
    launcher=rotary_embedding,
    sizes=named(
        "B H S D", tiny=(1, 4, 64, 64), small=(2, 8, 256, 64), medium=(2, 16, 512, 64), large=(2, 32, 1024, 128),
        xlarge=(2, 32, 2048, 128), llm_7b=(1, 32, 2048, 128), llm_13b=(1, 40, 2048, 128),
    ),
    edge_sizes=shapes("B H S D", (1, 8, 127, 64), (1, 8, 1023, 128), (3, 5, 33, 80), (1, 1, 1, 2)),
    check_sizes=shapes("B H S D", (1, 4, 64, 64), (3, 3, 37, 80), (1, 1, 1, 2)),
    draw_inputs=_draw_inputs,
    reference=_reference,
    baselines={"eager": _eager},
    compilable=_eager,
    flops=lambda s: 3 * s["B"] * s["H"] * s["S"] * s["D"],
    bytes=lambda s, e: (2 * s["B"] * s["H"] + 1) * s["S"] * s["D"] * e,
    search_space=lambda *_: combinations(HEADS=(1, 2, 4, 8), PAIRS=(512, 1024, 2048), num_warps=(2, 4, 8)),
    stress={"x": 5000},
    options=({"interleaved": False},),
    sliced=("x",),
)  # fmt: skip
