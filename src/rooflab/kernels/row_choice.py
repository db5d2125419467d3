"""How a row-wise kernel is launched: which block it takes, and among how many programs a long row is split."""

from typing import Any

import torch

from rooflab.hardware.occupancy import MAX_THREADS
from rooflab.hardware.target import Target
from rooflab.kernels.launch import cdiv, launch, power_of_two, target_of
from rooflab.kernels.workload import Config, Shape, distinct


def lanes_of(x: torch.Tensor, config: Config) -> int:
    """How many threads share a row, each with runs of 8 columns. A smaller power of two would only be slower."""
    return min(cdiv(config["BLOCK"], 8), config.get("num_warps", 4) * target_of(x).wave_size)


def launch_long(kernel: Any, M: int, x: torch.Tensor, *arguments: Any, **constants: Any) -> None:
    """Launch a kernel that first sums up each row and then writes it: once, or twice if programs share a row."""
    grid = (cdiv(M, constants["ROWS"]), constants.setdefault("PARTS", 1))
    if grid[1] == 1:
        launch(kernel, grid, x, None, *arguments, SUM=True, WRITE=True, **constants)
    else:
        parts = x.new_empty(grid[0] * constants["ROWS"] * 2 * grid[1], dtype=torch.float32)
        launch(kernel, grid, x, parts, *arguments, SUM=True, WRITE=False, **constants)
        launch(kernel, grid, x, parts, *arguments, SUM=False, WRITE=True, **constants)


def is_long(config: Config, width: int) -> bool:
    return config["BLOCK"] < width or "PARTS" in config


def row_config(target: Target, rows: int, block: int, per_thread: int, **others: int) -> Config:
    lanes = target.wave_size
    waves = min(max(rows * block // (per_thread * lanes), 1), MAX_THREADS // lanes)
    return {"ROWS": rows, "BLOCK": block, "num_warps": waves, **others}


def default_config(target: Target, shape: Shape, dtype: torch.dtype) -> Config:
    rows, width = shape.values()
    block, units = max(16, power_of_two(width)), target.compute_units
    if block > 16384:
        if 4 * rows < 5 * units:
            piece, per_thread = (2048, 8) if target.architecture.is_cdna else (4096, 16)
            parts = min(power_of_two(cdiv(4 * units, rows)), block // piece)
            return row_config(target, 1, piece, per_thread, PARTS=parts)
        if target.is_amd:
            return row_config(target, 1, 16384 if block > 65536 else 8192, 16, PARTS=1)
        # With larger blocks fewer rows are in progress at once, so that L2 still holds each when it is read again.
        piece = min(8192 if width <= 28672 else 16384 if width <= 65536 else 32768, 65536 // dtype.itemsize)
        if rows > 2 * units and rows * width * dtype.itemsize <= 2**25:
            piece = 8192  # L2 holds all the rows anyway, and with this block one round of programs takes them.
        return row_config(target, 1, piece, 16 if piece == 8192 else 32, PARTS=1)
    height, lanes = max(1, 1024 // block), target.wave_size
    if rows * block >= 4096 * units:
        # Each thread repeats the work on the remainder, so a peeled row gets fewer of them.
        few_waves = block == 8192 if target.is_amd else block >= 8192 and width % 8 != 0
        most = 64 if few_waves and dtype.itemsize == 2 else 32
        return row_config(target, height, block, 16 if block <= 256 else most)
    # Too little work to fill the GPU, so latency counts: a thread takes fewer elements, and a program fewer rows.
    height = max(min(height, power_of_two(cdiv(rows, units))), 8 * lanes // block)
    return row_config(target, height, block, 8 if block <= 512 else 16 if block <= 64 * lanes else 32)


def summing_config(target: Target, shape: Shape, dtype: torch.dtype) -> Config:
    """A kernel that only reads need not hold a row, so where rows are many it loops over a small block."""
    (rows, width), units = shape.values(), target.compute_units
    if width > 8192 and rows >= 4 * units:
        return row_config(target, 1, 4096, 16, PARTS=1)
    if width > 16384 and 4 * rows >= 5 * units:
        return row_config(target, 1, 8192, 16, PARTS=1)
    if width > 2048 and rows >= 4 * units:
        return row_config(target, 1, 1024 if rows >= 32 * units else 2048, 16, PARTS=1)
    if 64 < width <= 2048 and rows * width >= 8192 * units:
        # Fewer threads share a row, so less is spent on the reduction across them, and on padding.
        block = max(64, power_of_two(width) // 4)
        tile, per_thread = (1024, 8) if block < 256 else (512, 16)
        return row_config(target, tile // block, block, per_thread)
    return default_config(target, shape, dtype)


def search_space(target: Target, shape: Shape, dtype: torch.dtype) -> list[Config]:
    rows, width = shape.values()
    whole, per_threads = max(16, power_of_two(width)), (8, 16, 32, 64)
    heights = [2**shift for shift in range(8) if 2**shift * whole <= (32768 if shift == 0 else 8192)]
    configs = [
        row_config(target, height, whole, each) for height in heights if height < 2 * rows for each in per_threads
    ]
    for block in (1024, 2048, 4096, 8192, 16384, 32768):
        for programs in (1, 2 * target.compute_units, 8 * target.compute_units) if block < whole else ():
            parts = min(power_of_two(cdiv(programs, rows)), whole // block)
            configs += [row_config(target, 1, block, each, PARTS=parts) for each in per_threads[:3]]
    return distinct(configs)
