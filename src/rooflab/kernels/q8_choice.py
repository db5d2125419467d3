"""Which tile `q8_matmul` takes, and when it dequantises the weights first."""

import torch

from rooflab.hardware.target import Target
from rooflab.kernels.launch import cdiv, family, with_matrix_options
from rooflab.kernels.tile_choice import Costs, fitted, quickest, with_splits
from rooflab.kernels.workload import Config, Shape, combinations

# Each tile of tokens dequantises the weights anew, so tiles are tall.
_TILES = {
    "hopper": ((128, 64, 128, 4, 3),),
    "cdna": ((128, 128, 64, 4, 1), (16, 64, 256, 4, 1), (64, 64, 128, 4, 1)),
    "cdna4": ((128, 128, 64, 4, 1), (16, 64, 256, 4, 1), (64, 64, 128, 4, 1)),
    "gfx11": ((128, 128, 32, 8, 1), (64, 64, 64, 4, 1)),
    "other": ((128, 128, 32, 4, 1), (16, 64, 256, 4, 1), (64, 64, 64, 4, 1)),
}
# Dequantising makes a step far longer than a plain product's.
_COSTS = {
    "hopper": Costs(60, 1e6, 7e5, 9e6, 550),
    "cdna": Costs(24, 1.5e6, 3e5, 8e6, 200),
    "cdna4": Costs(60, 2.8e6, 4e5, 30e6, 800),
    "gfx11": Costs(50, 1.2e6, 5e5, 9e6, 500),
    "other": Costs(45, 8e5, 5e5, 8e6, 500),
}
_TALL_ON_HOPPER = (256, 64, 64, 4, 3)
# Past so many tokens it is faster to dequantise first: with fewer than 2²⁴ weights, and with more.
_MOST_TOKENS = {"hopper": (256, 640), "cdna": (256, 256), "cdna4": (768, 448), "gfx11": (128, 192), "other": (128, 256)}
_MOST_DEQUANTIZED = 2**28  # Weights, which take 512 MiB of scratch memory.


def _candidates(target: Target, shape: Shape) -> list[Config]:
    # Not for all of Hopper's family: Triton 3.6 crashes on WEIGHTS_LEFT when compiling for Blackwell.
    order = {"WEIGHTS_LEFT": True} if target.architecture.matrix == "wgmma" else {}
    tall = (_TALL_ON_HOPPER,) if order and shape["T"] > 128 else ()
    tiles = [tile | order for tile in fitted(target, _TILES[family(target)] + tall, shape["T"])]
    return with_splits(target, tiles, shape["T"], shape["N"], shape["K"], fills=(1, 2, 4))


def _time_in_pairs(target: Target, shape: Shape, config: Config) -> float:
    """Fitted to an H100's times. An SM holds two programs, and one dequantises while the other multiplies.

    So two take hardly longer than one.
    """
    m, n, split, units = config["BLOCK_M"], config["BLOCK_N"], config.get("SPLIT_K", 1), target.multiprocessors
    rounds, cut = divmod(cdiv(shape["T"], m) * cdiv(shape["N"], n), units)
    parts = cdiv(cut * split, units)  # That an SM takes after its whole tiles.
    if split == 1 or not rounds:
        pairs = cdiv(rounds + parts, 2) / split
    else:
        pairs = max(cdiv(rounds, 2), (rounds + parts / split) / 2)
    adding = 6e4 + 8 * min(m, shape["T"]) * n * cut * split / units if split > 1 else 0
    return pairs * (shape["K"] + 256) * (m + 64) + adding


def fused_config(target: Target, shape: Shape, dtype: torch.dtype) -> Config:
    """The default among the kernels that dequantise in registers."""
    if shape["T"] == 1:
        return {"ROWS": 4, "HALVES": 128, "num_warps": 128 // target.wave_size}
    if target.architecture.matrix == "wgmma" and shape["T"] > 128:
        return min(_candidates(target, shape), key=lambda config: _time_in_pairs(target, shape, config))
    return quickest(target, _candidates(target, shape), shape["T"], shape["N"], shape["K"], _COSTS)


def default_config(target: Target, shape: Shape, dtype: torch.dtype) -> Config:
    weights = shape["N"] * shape["K"]
    if shape["T"] > _MOST_TOKENS[family(target)][weights >= 2**24] and weights <= _MOST_DEQUANTIZED:
        return {"DEQUANTIZE_FIRST": True}
    return fused_config(target, shape, dtype)


def search_space(target: Target, shape: Shape, dtype: torch.dtype) -> list[Config]:
    if shape["T"] == 1:
        return combinations(ROWS=(2, 4, 8), HALVES=(64, 128, 256), num_warps=(1, 2, 4))
    configs = _candidates(target, shape)
    transposed = [config | {"WEIGHTS_LEFT": True} for config in configs if target.is_amd]
    first = [{"DEQUANTIZE_FIRST": True}] if shape["T"] > 64 else []
    return with_matrix_options(target, configs) + transposed + first
