"""Which tile attention takes, and among how many programs a head's keys are split."""

import torch

from rooflab.hardware.target import Target
from rooflab.kernels.launch import cdiv, family, has_triton, power_of_two, with_matrix_options
from rooflab.kernels.workload import Config, Shape

# BLOCK_M, BLOCK_N, warps and stages, for head sizes up to 64, 128 and 256.
_PREFILL = {
    "hopper": ((64, 64, 4, 3), (64, 64, 4, 3), (128, 64, 8, 2)),
    "cdna": ((64, 64, 4, 1), (128, 64, 4, 1), (64, 64, 4, 1)),
    "cdna4": ((64, 64, 4, 2), (128, 32, 4, 2), (64, 64, 4, 1)),
    "gfx11": ((64, 32, 4, 1), (128, 16, 8, 1), (32, 16, 8, 1)),
    "other": ((128, 32, 4, 1), (128, 32, 8, 1), (64, 32, 8, 1)),
}
# BLOCK_N when decoding, for the same head sizes.
_DECODE = {"cdna": (64, 64, 64), "cdna4": (64, 64, 64), "gfx11": (128, 32, 16), "other": (64, 64, 32)}
_MOST_SPLITS = 64


def _rows(shape: Shape) -> int:
    """The queries that share a KV head."""
    return shape["S"] * shape["H"] // shape.get("HKV", shape["H"])


def _programs(shape: Shape, m: int) -> int:
    return shape["B"] * shape.get("HKV", shape["H"]) * cdiv(_rows(shape), m)


def _is_decoding(shape: Shape) -> bool:
    return _rows(shape) <= 32


def _config(shape: Shape, m: int, n: int, warps: int, stages: int, split: int) -> Config:
    """A part has a block of keys at least, and more in prefill, where its sums are large."""
    most = cdiv(shape.get("SK", shape["S"]), n if _is_decoding(shape) else 8 * m)
    split = max(1, min(split, most, _MOST_SPLITS))
    return {"BLOCK_M": m, "BLOCK_N": n, "num_warps": warps, "num_stages": stages, "SPLIT_KEYS": split}


def _filling(target: Target, shape: Shape, tile: tuple[int, ...], per_unit: int) -> Config:
    """`tile`, with the keys split so that each CU gets up to `per_unit` programs."""
    m, n, warps, stages = tile
    return _config(shape, m, n, warps, stages, per_unit * target.multiprocessors // _programs(shape, m))


def _decode_on_hopper(target: Target, shape: Shape) -> Config:
    """Three SMs in four can use all the bandwidth, so keys are split only if that saves more than a second launch."""
    units, programs, keys, split = target.multiprocessors, _programs(shape, 16), shape.get("SK", shape["S"]), 1
    rounds = cdiv(programs, units)
    if rounds <= 2 and (0.75 * rounds - programs / units) * keys * shape["D"] > 25_000:
        once = units // programs
        split = once if once * programs >= 0.85 * units and keys >= 512 * once else 2 * units * rounds // programs
    # An SM's programs share its shared memory, so the more they are, the smaller their blocks.
    n = 16384 // power_of_two(shape["D"]) // power_of_two(cdiv(programs * split, units))
    n = max(32, min(n, 128 if keys >= 128 * split else 64))
    return _config(shape, 16, n, 2 if n == 32 else 4, 3, split)


def default_config(target: Target, shape: Shape, dtype: torch.dtype) -> Config:
    kind, size = family(target), (shape["D"] > 64) + (shape["D"] > 128)
    if _is_decoding(shape):
        if kind == "hopper":
            return _decode_on_hopper(target, shape)
        return _filling(target, shape, (16, _DECODE[kind][size], 4, 1), 4)
    if not target.is_amd and target.architecture.lds_bytes <= 2**16:  # Turing.
        return _filling(target, shape, (32, 16, 4, 1), 1)
    if kind == "hopper" and (size == 0 or (size == 1 and shape.get("SK", shape["S"]) > 2048)):
        # With fewer registers an SM holds 16 warps, and one program's softmax hides behind another's products.
        # The narrow loads of an unaligned head need more registers, and would spill.
        limit = {} if shape["D"] % 16 else {"maxnreg": 128}
        return _filling(target, shape, (128, 64, 8, 2) if size else _PREFILL[kind][size], 1) | limit
    # Twice the queries share each block of keys, where that leaves no CU idle. Older Tritons spill with this tile.
    if kind == "cdna4" and shape["D"] == 128 and _programs(shape, 256) >= target.multiprocessors and has_triton("3.9"):
        return _filling(target, shape, (256, 64, 8, 2), 1)
    wider_reads = {"kpack": 2} if kind == "cdna" and size == 1 and target.architecture.kpack else {}
    return _filling(target, shape, _PREFILL[kind][size], 1) | wider_reads


def search_space(target: Target, shape: Shape, dtype: torch.dtype) -> list[Config]:
    widths, stages = ((32, 64, 128), (2, 3)) if family(target) == "hopper" else ((16, 32, 64), (1,))
    heights, fills = (((16, 2), (16, 4)), (1, 2, 4)) if _is_decoding(shape) else (((64, 4), (128, 4), (128, 8)), (1,))
    tiles = [(m, n, warps, each) for m, warps in heights for n in widths for each in stages]
    return with_matrix_options(target, [_filling(target, shape, tile, fill) for tile in tiles for fill in fills])
