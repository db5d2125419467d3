"""What the row-wise kernels share: 128-bit loads at any width, and rows that several programs take together.

A row whose width is no multiple of 8 may start off a 16-byte boundary, and would be loaded an element at a time. So it
is peeled into an aligned body and a remainder: at most 7 elements before the body, and at most 7 after it.

A row that is longer than a block is looped over. Where rows are too few to fill the GPU, PARTS programs share a row:
they take its blocks in turn, and a second launch combines their partial sums.
"""

from typing import Any

import torch
import triton
import triton.language as tl

from rooflab.hardware.occupancy import MAX_THREADS
from rooflab.hardware.target import Target
from rooflab.kernels.launch import cdiv, launch, power_of_two
from rooflab.kernels.workload import Config, Shape, distinct

# Stands in for a maximum of -inf, which would give NaN when subtracted from itself. No finite value lies below it.
LOWEST = tl.constexpr(-(2 - 2.0**-23) * 2.0**127)


@triton.jit
def exp(x):
    """`tl.exp` spends three more instructions on subnormal results, which no sum with a term of 1 can notice."""
    return tl.exp2(x * 1.4426950408889634)


@triton.jit
def row_numbers(ROWS: tl.constexpr):
    return tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]


@triton.jit
def locate(M, N, ROWS: tl.constexpr, PEEL: tl.constexpr):
    """Where this program's ROWS rows lie in an [M, N] tensor. All offsets count elements.

    Returns `base, body, length, remainder, in_remainder`. `base` is a 64-bit offset into the tensor, and the other
    offsets are 32-bit ones from there. Each row's aligned middle starts at `body` and has `length` elements.
    `remainder` has 16 offsets a row for the elements before and after that, and `in_remainder` is their mask.
    Where programs share a row, the first one takes its remainder. Without PEEL, N must be a multiple of 8.
    """
    first, rows = tl.program_id(0).to(tl.int64) * ROWS, tl.arange(0, ROWS)[:, None]
    exists = rows < tl.minimum(M - first, ROWS).to(tl.int32)
    start = rows * N + ((first * N % 8).to(tl.int32) if PEEL else 0)
    head = -start & 7 if PEEL else 0
    # Dividing and multiplying by 8 tells the compiler about the alignment.
    length = tl.where(exists, tl.maximum(N - head, 0), 0) // 8 * 8
    slots = tl.arange(0, 16)[None, :]
    in_remainder = exists & (slots < tl.where(tl.program_id(1) == 0, N - length, 0))
    return (
        first * N // 8 * 8,
        (start + head) // 8 * 8,
        length,
        start + tl.where(slots < head, slots, slots + length),
        in_remainder,
    )


@triton.jit
def own_blocks(N, BLOCK: tl.constexpr, PARTS: tl.constexpr):
    """How many blocks of a row are this program's."""
    return ((N - 1) // BLOCK + PARTS - tl.program_id(1)) // PARTS


@triton.jit
def block_columns(step, BLOCK: tl.constexpr, PARTS: tl.constexpr):
    return (step * PARTS + tl.program_id(1)) * BLOCK + tl.arange(0, BLOCK)[None, :]


@triton.jit
def share_sums(parts_ptr, one, other, ROWS: tl.constexpr, PARTS: tl.constexpr):
    """Store this program's two partial results for each row, which the second launch loads with `shared_sums`."""
    pointers = parts_ptr + row_numbers(ROWS) * 2 * PARTS + tl.program_id(1)
    tl.store(pointers, one)
    tl.store(pointers + PARTS, other)


@triton.jit
def shared_sums(parts_ptr, ROWS: tl.constexpr, PARTS: tl.constexpr):
    pointers = parts_ptr + row_numbers(ROWS) * 2 * PARTS + tl.arange(0, PARTS)[None, :]
    return tl.load(pointers), tl.load(pointers + PARTS)


@triton.jit
def join_exponentials(peaks, totals):
    """Merge each row's partial results: its maximum, and the sum of totals·exp(peaks − maximum)."""
    peak = tl.max(peaks, 1, keep_dims=True)
    return peak, tl.sum(totals * exp(peaks - peak), 1, keep_dims=True)


@triton.jit
def exponential_sum(x_ptr, M, N, ROWS: tl.constexpr, BLOCK: tl.constexpr, PARTS: tl.constexpr, PEEL: tl.constexpr):
    """The maximum of this program's part of each row, and its sum of exp(x − maximum)."""
    base, body, length, remainder, in_remainder = locate(M, N, ROWS, PEEL)
    if PEEL:
        ends = tl.load(x_ptr + base + remainder, mask=in_remainder, other=-float("inf")).to(tl.float32)
    # A running maximum for each 8 columns, which one thread holds: threads exchange values only after the loop.
    peaks, totals = tl.full((ROWS, BLOCK // 8), LOWEST, tl.float32), tl.zeros((ROWS, BLOCK // 8), tl.float32)
    for step in range(own_blocks(N, BLOCK, PARTS)):
        cols = block_columns(step, BLOCK, PARTS)
        x = tl.load(x_ptr + base + (body + cols), mask=cols < length, other=-float("inf"))
        x = x.to(tl.float32).reshape(ROWS, BLOCK // 8, 8)
        higher = tl.maximum(peaks, tl.max(x, 2))
        peaks, totals = higher, totals * exp(peaks - higher) + tl.sum(exp(x - higher[:, :, None]), 2)
    peak, total = join_exponentials(peaks, totals)
    if PEEL:
        higher = tl.maximum(peak, tl.max(ends, 1, keep_dims=True))
        peak, total = higher, total * exp(peak - higher) + tl.sum(exp(ends - higher), 1, keep_dims=True)
    return peak, total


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
        return row_config(target, 1, 16384 if block > 65536 else 8192, 16, PARTS=1)
    height, lanes = max(1, 1024 // block), target.wave_size
    if rows * block >= 4096 * units:
        most = 64 if target.is_amd and block == 8192 and dtype.itemsize == 2 else 32
        return row_config(target, height, block, 16 if block <= 256 else most)
    # Too little work to fill the GPU, so latency counts: a thread takes fewer elements, and a program fewer rows.
    height = max(min(height, power_of_two(cdiv(rows, units))), 8 * lanes // block)
    return row_config(target, height, block, 8 if block <= 512 else 16 if block <= 64 * lanes else 32)


def summing_config(target: Target, shape: Shape, dtype: torch.dtype) -> Config:
    """A kernel that only reads need not hold a row, so where rows are many it loops over a small block."""
    rows, width = shape.values()
    if width > 2048 and rows >= 4 * target.compute_units:
        return row_config(target, 1, 2048, 16 if rows >= 16 * target.compute_units else 8, PARTS=1)
    return default_config(target, shape, dtype)


def search_space(target: Target, shape: Shape, dtype: torch.dtype) -> list[Config]:
    rows, width = shape.values()
    whole, per_threads = max(16, power_of_two(width)), (8, 16, 32, 64)
    heights = [2**shift for shift in range(8) if 2**shift * whole <= (32768 if shift == 0 else 8192)]
    configs = [
        row_config(target, height, whole, each) for height in heights if height < 2 * rows for each in per_threads
    ]
    for block in (1024, 2048, 4096, 8192, 16384):
        for programs in (1, 2 * target.compute_units, 8 * target.compute_units) if block < whole else ():
            parts = min(power_of_two(cdiv(programs, rows)), whole // block)
            configs += [row_config(target, 1, block, each, PARTS=parts) for each in per_threads[:3]]
    return distinct(configs)
