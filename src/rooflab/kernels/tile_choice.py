"""Which tile a matrix product takes: of those that suit the architecture, the one with the least estimated time."""

from typing import NamedTuple

import torch

from rooflab.hardware.target import Target
from rooflab.kernels.launch import cdiv, family, has_triton, power_of_two
from rooflab.kernels.tiles import MOST_PARTS
from rooflab.kernels.workload import Config, distinct

Tiles = tuple[tuple[int, ...], ...]
"""BLOCK_M, BLOCK_N, BLOCK_K, warps and stages. A shorter batch takes a shorter BLOCK_M."""

_LARGEST = ((256, 256, 64, 4, 2),) if has_triton("3.7") else ()  # Triton 3.6 spills with it.
_FEW_TOKENS: dict[str, Tiles] = {
    "hopper": (
        (64, 128, 128, 8, 4), (64, 64, 128, 4, 7), (64, 32, 128, 4, 7), (32, 32, 256, 4, 5), (16, 16, 256, 2, 5),
    ),
    "cdna": ((64, 64, 128, 4, 2), (16, 32, 256, 2, 2)),
    "cdna4": ((64, 128, 64, 4, 2), (64, 64, 128, 4, 2), (16, 32, 256, 2, 2)),
    "gfx11": ((64, 64, 64, 4, 2), (16, 32, 128, 2, 2)),
    "other": ((64, 64, 64, 4, 2), (16, 32, 128, 2, 2)),
}  # fmt: skip
_MANY_TOKENS: dict[str, Tiles] = {
    "hopper": (
        (128, 256, 64, 8, 4), (128, 128, 64, 8, 5), (64, 256, 64, 8, 5), (64, 128, 128, 4, 4), (64, 64, 128, 4, 6),
        (64, 32, 128, 4, 7),
    ),
    "cdna": ((128, 128, 64, 4, 2), (64, 64, 64, 4, 2)),
    "cdna4": (*_LARGEST, (256, 128, 64, 8, 2), (128, 128, 64, 4, 2), (128, 64, 128, 4, 2)),
    "gfx11": ((128, 128, 32, 8, 2), (64, 64, 64, 4, 2)),
    "other": ((256, 128, 32, 8, 2), (128, 128, 32, 4, 2), (64, 64, 64, 4, 2)),
}  # fmt: skip


class Costs(NamedTuple):
    """In a CU's multiply-adds. Hopper's are fitted to measured times, and AMD's to the time model."""

    load: float  # Of an element.
    step: float  # The latency of a step of the loop, which a CU pays once for all its programs.
    start: float  # Of a program.
    launch: float  # The second one, which adds the parts.
    part: float  # Of each partial sum that it adds.


_COSTS = {
    "hopper": Costs(55, 4e4, 4.4e6, 12e6, 1400),
    "cdna": Costs(11, 5.7e5, 3e5, 6.3e6, 900),
    "cdna4": Costs(130, 7.5e5, 5e5, 50e6, 1200),
    "gfx11": Costs(33, 3e5, 5e5, 9e6, 2400),
    "other": Costs(22, 4e5, 5e5, 8e6, 500),
}
_TILE_K = 128  # Storing a tile costs as much as this much more K.


def tile_config(m: int, n: int, k: int, warps: int, stages: int, **others: int) -> Config:
    return {"BLOCK_M": m, "BLOCK_N": n, "BLOCK_K": k, "GROUP_M": 8, "num_warps": warps, "num_stages": stages, **others}


def fitted(target: Target, tiles: Tiles, M: int) -> list[Config]:
    """`tiles` as configurations for M rows."""
    # 16x16 MFMA draws less power than 32x32, so the clock stays higher.
    options = {"matrix_instr_nonkdim": 16} if target.architecture.is_cdna else {}
    return distinct([tile_config(min(m, max(16, power_of_two(M))), *others, **options) for m, *others in tiles])


def tiles_for(target: Target, M: int, dtype: torch.dtype, largest: bool = True) -> list[Config]:
    """CDNA4's `largest` tile has no registers to spare for narrow loads or stores."""
    if dtype == torch.float32:
        return fitted(target, ((64, 64, 16 if target.architecture.is_rdna else 32, 4, 2),), M)
    if M > 64:
        tiles = _MANY_TOKENS[family(target)]
        return fitted(target, tuple(tile for tile in tiles if largest or tile not in _LARGEST), M)
    # A tile that is shorter than the batch reads the weights again, which only AMD's defaults gain by.
    return [tile for tile in fitted(target, _FEW_TOKENS[family(target)], M) if target.is_amd or tile["BLOCK_M"] >= M]


def tiles_to_try(target: Target, M: int, dtype: torch.dtype) -> list[Config]:
    """For `rooflab tune`: a card may favour a related family's tiles."""
    tiles = _FEW_TOKENS if M <= 64 else _MANY_TOKENS
    one, other = ("cdna", "cdna4") if target.architecture.is_cdna else ("gfx11", "other")
    return tiles_for(target, M, dtype) + fitted(target, tiles[one] + tiles[other], M)


def with_splits(
    target: Target, configs: list[Config], M: int, N: int, K: int, fills: tuple[int, ...] = (1, 2)
) -> list[Config]:
    """Each of `configs`, whole and with its last round cut into as many parts as give each CU `fills` programs."""
    found = []
    for config in configs:
        cut = cdiv(M, config["BLOCK_M"]) * cdiv(N, config["BLOCK_N"]) % target.multiprocessors
        most = min(MOST_PARTS.value, K // (4 * config["BLOCK_K"]))
        splits = {min(most, fill * target.multiprocessors // cut) for fill in fills if cut}
        found += [config, *(config | {"SPLIT_K": split} for split in sorted(splits) if split > 1)]
    return found


def quickest(target: Target, configs: list[Config], M: int, N: int, K: int, costs: dict[str, Costs] = _COSTS) -> Config:
    """A large tile loads less for each product, and a small one leaves fewer CUs idle in the last round."""
    units, (load, step, start, launch, part) = target.multiprocessors, costs[family(target)]

    def cost(config: Config) -> float:
        m, n, split = config["BLOCK_M"], config["BLOCK_N"], config.get("SPLIT_K", 1)
        rounds, cut = divmod(cdiv(M, m) * cdiv(N, n), units)
        last_rounds = cdiv(cut * split, units)
        depth = rounds * (K + _TILE_K) + last_rounds * (K / split + _TILE_K)
        waits = step * (K if rounds else K / split) / config["BLOCK_K"] + start * (rounds + last_rounds)
        adding = launch + part * min(m, M) * n * cut * split / units if split > 1 else 0
        return depth * (m * n + load * (m + n)) + waits + adding

    return min(configs, key=cost)
