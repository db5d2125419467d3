"""The gated MLP, (act(x·Wgᵀ) ⊙ x·Wuᵀ)·Wdᵀ. Gate and up share one kernel, so neither is written to memory."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from rooflab.errors import unknown
from rooflab.hardware.target import Target
from rooflab.kernels.custom_op import custom_op
from rooflab.kernels.launch import (
    cdiv,
    check_shape,
    check_tensors,
    choose_config,
    require,
    target_of,
    with_matrix_options,
)
from rooflab.kernels.matmul import multiply
from rooflab.kernels.rows import exp
from rooflab.kernels.tile_choice import quickest, tiles_for, tiles_to_try
from rooflab.kernels.tiles import launch_tiles, own_work, store_tile, tile_corner, to_load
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

ACTIVATIONS: dict[str, Callable[..., torch.Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "relu2": lambda gate: F.relu(gate).square(),
}


@triton.jit(do_not_specialize=["whole", "cut", "share"])
def gate_up_kernel(
    x_ptr, gate_ptr, up_ptr, ACTIVATION: tl.constexpr, hidden_ptr, stride_m, stride_n,
    parts_ptr, M, N, K, whole, cut, share, EVEN_K: tl.constexpr, XCDS: tl.constexpr, INDEX: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, GROUP_M: tl.constexpr,
    ONE_DOT: tl.constexpr = False,
):  # fmt: skip
    """ONE_DOT loads both weights as one tile, since Hopper runs one wide product faster than two narrow ones."""
    tl.static_assert(parts_ptr is None, "the activation needs the whole sum, so fused_mlp takes no SPLIT_K")
    tile, _, steps, slot = own_work(parts_ptr, whole, cut, share, K, BLOCK_K, XCDS)
    row, col = tile_corner(tile, M, N, BLOCK_M, BLOCK_N, GROUP_M, INDEX)
    rows, cols, ks = row + tl.arange(0, BLOCK_M), col + tl.arange(0, BLOCK_N), tl.arange(0, BLOCK_K)
    x_rows, x_mask = to_load(rows[:, None], M)
    x_offsets, w_offsets = x_rows * K + ks[None, :], (cols % N)[None, :] * K + ks[:, None]
    if ONE_DOT:
        # AMD's compiler cannot choose between two pointers, so this chooses between their addresses.
        both_cols = tl.arange(0, 2 * BLOCK_N)[None, :]
        addresses = tl.where(both_cols < BLOCK_N, gate_ptr.to(tl.int64), up_ptr.to(tl.int64))
        w_ptrs = tl.multiple_of(addresses.to(gate_ptr.dtype), [16, 16])
        w_ptrs += (col + both_cols % BLOCK_N) % N * K + ks[:, None]
        both = tl.zeros((BLOCK_M, 2 * BLOCK_N), tl.float32)
    else:
        gate, up = tl.zeros((BLOCK_M, BLOCK_N), tl.float32), tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for step in range(steps):
        k, inside = step * BLOCK_K, ks < (BLOCK_K if EVEN_K else K - step * BLOCK_K)
        x = tl.load(x_ptr + k + x_offsets, mask=x_mask & inside[None, :], other=0)
        if ONE_DOT:
            both = tl.dot(x, tl.load(w_ptrs + k, mask=inside[:, None], other=0), both, input_precision="ieee")
        else:
            w_gate = tl.load(gate_ptr + k + w_offsets, mask=inside[:, None], other=0)
            w_up = tl.load(up_ptr + k + w_offsets, mask=inside[:, None], other=0)
            gate = tl.dot(x, w_gate, gate, input_precision="ieee")
            up = tl.dot(x, w_up, up, input_precision="ieee")
    if ONE_DOT:
        gate, up = both.reshape(BLOCK_M, 2, BLOCK_N).permute(0, 2, 1).split()
    if ACTIVATION == "silu":
        root = tl.rsqrt(1 + exp(-gate))  # Squaring this is several instructions shorter than dividing.
        gate = gate * root * root
    elif ACTIVATION == "gelu":
        gate = 0.5 * gate * (1 + tl.erf(gate * 0.7071067811865476))
    else:
        gate = tl.where(gate < 0, 0.0, gate * gate)
    store_tile(hidden_ptr, stride_m, stride_n, parts_ptr, slot, gate * up, rows[:, None], cols[None, :], M, N)


def _halved(tile: Config) -> Config:
    """With its two accumulators, the gate and up kernel is a matmul of twice the width."""
    return tile | {"BLOCK_N": tile["BLOCK_N"] // 2}


def _wide(tiles: list[Config]) -> list[Config]:
    return [tile for tile in tiles if tile["BLOCK_N"] >= 32]


def _in_whole_rounds(target: Target, tile: Config, M: int, N: int) -> int:
    """How many of N columns to give to `tile`: all, unless its last round would leave half of the CUs idle."""
    down, across, units = cdiv(M, tile["BLOCK_M"]), cdiv(N, tile["BLOCK_N"]), target.multiprocessors
    spare = cdiv(down * across % units, down)
    return (across - spare) * tile["BLOCK_N"] if 0 < spare < across and 2 * spare * down <= units else N


def default_config(target: Target, shape: Shape, dtype: torch.dtype) -> Config:
    M, K, N = shape.values()
    tiles = _wide(tiles_for(target, M, dtype, largest=K % 16 == N % 16 == 0))
    tile = _halved(quickest(target, tiles, M, 2 * N, K))
    if target.architecture.matrix != "wgmma" or M <= 64 or dtype == torch.float32:
        return tile
    # The first tile is the largest and the most efficient, where a last, nearly empty round does not spoil that.
    if _in_whole_rounds(target, _halved(tiles[0]), M, N) < N:
        tile = _halved(tiles[0])
    return tile | {"ONE_DOT": True, "RETILE_LAST_ROUND": True}


def search_space(target: Target, shape: Shape, dtype: torch.dtype) -> list[Config]:
    tiles = [_halved(tile) for tile in _wide(tiles_to_try(target, shape["B"], dtype))]
    tiles = [tile | {"ONE_DOT": True} for tile in tiles] if target.architecture.matrix == "wgmma" else tiles
    cut = [tile for tile in tiles if _in_whole_rounds(target, tile, shape["B"], shape["F"]) < shape["F"]]
    return with_matrix_options(target, tiles) + [tile | {"RETILE_LAST_ROUND": True} for tile in cut]


def _gate_up(
    x: torch.Tensor, w_gate: torch.Tensor, w_up: torch.Tensor, activation: str, hidden: torch.Tensor, config: Config
) -> None:
    """Fill `hidden`. With RETILE_LAST_ROUND, a second launch takes its last columns in tiles that suit so few."""
    (M, N), K, config, target = hidden.shape, x.shape[-1], dict(config), target_of(x)
    if w_gate.data_ptr() % 16 or w_up.data_ptr() % 16:
        config.pop("ONE_DOT", None)
    cut = _in_whole_rounds(target, config, M, N) if config.pop("RETILE_LAST_ROUND", False) else N
    stride = hidden.stride(0)
    reach = max(M * K, N * K, M * stride)
    launch_tiles(gate_up_kernel, (x, w_gate, w_up, activation), hidden, (stride, 1), M, cut, K, reach, config)
    if cut < N:
        rest = choose_config("fused_mlp", {"B": M, "D": K, "F": N - cut}, x, default_config, tunable=False)
        _gate_up(x, w_gate[cut:], w_up[cut:], activation, hidden[:, cut:], rest | {"RETILE_LAST_ROUND": False})


def _output(
    x: torch.Tensor, w_gate: torch.Tensor, w_up: torch.Tensor, w_down: torch.Tensor, activation: str
) -> torch.Tensor:
    check_tensors("fused_mlp", "x w_gate w_up w_down", x, w_gate, w_up, w_down)
    if activation not in ACTIVATIONS:
        raise unknown("activation", activation, ACTIVATIONS)
    require(x.ndim >= 1 and w_gate.ndim == 2, "fused_mlp", "needs x[..., D] and w_gate[F, D]")
    K, N = x.shape[-1], w_gate.shape[0]
    check_shape("fused_mlp", "w_gate", w_gate, N, K)
    check_shape("fused_mlp", "w_up", w_up, N, K)
    check_shape("fused_mlp", "w_down", w_down, K, N)
    return torch.empty_like(x, memory_format=torch.contiguous_format)


def _eager(
    x: torch.Tensor, w_gate: torch.Tensor, w_up: torch.Tensor, w_down: torch.Tensor, activation: str = "silu"
) -> torch.Tensor:
    return F.linear(ACTIVATIONS[activation](F.linear(x, w_gate)) * F.linear(x, w_up), w_down)


@custom_op(
    "Tensor x, Tensor w_gate, Tensor w_up, Tensor w_down, str activation", _output, _eager,
    autocast=("x", "w_gate", "w_up", "w_down"),
)  # fmt: skip
def fused_mlp(
    x: torch.Tensor, w_gate: torch.Tensor, w_up: torch.Tensor, w_down: torch.Tensor, activation: str = "silu",
    *, config: Config | None = None,
) -> torch.Tensor:  # fmt: skip
    """x[..., D] through w_gate[F, D], w_up[F, D] and w_down[D, F]. `activation` is silu, gelu (by erf) or relu2."""
    out = _output(x, w_gate, w_up, w_down, activation)
    N, K = w_gate.shape
    if out.numel() == 0 or N == 0:
        return out.zero_()
    M = out.numel() // K
    hidden = x.new_empty(M, N)
    config = config or choose_config("fused_mlp", {"B": M, "D": K, "F": N}, x, default_config, activation == "silu")
    _gate_up(x.contiguous(), w_gate.contiguous(), w_up.contiguous(), activation, hidden, config)
    return multiply(hidden, w_down.T, out)


def _reference(
    x: torch.Tensor, w_gate: torch.Tensor, w_up: torch.Tensor, w_down: torch.Tensor, activation: str = "silu"
) -> Exact:
    gate, up, down = F.linear(x.double(), w_gate.double()), F.linear(x.double(), w_up.double()), w_down.double()
    hidden = ACTIVATIONS[activation](gate) * up
    # Gate, up and their product may each be rounded; the activations' slopes are about 1 or scale with their value.
    spread = F.linear((hidden.abs() + (gate * up).abs()).square(), down.square()).sqrt()
    underflow = 4 * smallest(x.dtype) * down.norm(dim=1)
    return Exact(F.linear(hidden, down), spread, 2 * sum_error(sum(w_gate.shape)) * spread + underflow)


def _draw_inputs(s: Shape, draw: Draw) -> Inputs:
    return {
        "x": draw.normal(s["B"], s["D"]),
        "w_gate": draw.normal(s["F"], s["D"], scale=0.02),
        "w_up": draw.normal(s["F"], s["D"], scale=0.02),
        "w_down": draw.normal(s["D"], s["F"], scale=0.02),
    }


WORKLOAD = Workload(
    name="fused_mlp",
    launcher=fused_mlp,
    sizes=named(
        "B D F", tiny=(32, 128, 256), small=(256, 512, 1024), medium=(1024, 1024, 2048), large=(2048, 2048, 5504),
        xlarge=(4096, 4096, 11008), llm_7b=(2048, 4096, 11008), llm_13b=(2048, 5120, 13824),
    ),
    edge_sizes=shapes("B D F", (1023, 1024, 2048), (4097, 512, 1024), (5, 333, 777), (2000, 136, 2120)),
    check_sizes=shapes("B D F", (32, 64, 64), (70, 40, 70), (3, 33, 1100)),
    draw_inputs=_draw_inputs,
    reference=_reference,
    baselines={"eager": _eager},
    compilable=_eager,
    flops=lambda s: 6 * s["B"] * s["D"] * s["F"],
    bytes=lambda s, e: (2 * s["B"] * s["D"] + 3 * s["D"] * s["F"]) * e,
    search_space=search_space,
    stress={"x": 16},
    options=({"activation": "gelu"}, {"activation": "relu2"}),
    sliced=("x",),
    uses_matrix_cores=True,
)  # fmt: skip
