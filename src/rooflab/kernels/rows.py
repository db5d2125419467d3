"""What the row-wise kernels share: which rows a program takes, and 128-bit loads at any row width.

A program keeps the first block or blocks of its ROWS rows in registers, and loops over the rest if there is any.
Rows whose width is no multiple of 8 do not start on a 16-byte boundary, and would be loaded an element at a time.
So each is peeled into an aligned body, of the same length in every row, and an edge of at most 14 elements that lie
before and after it. Every eighth row is aligned alike, so a program then takes rows that are 8 apart, and they share
their weights and masks. Narrow rows stay with their neighbours, since so much of each lies in cache lines that
they share.

LANES threads share a row. Each first folds its own columns, edge included, so that threads talk once per reduction.
"""

from __future__ import annotations

import triton
import triton.language as tl

VECTOR = tl.constexpr(8)
_NARROW = tl.constexpr(128)
# Stands in for a maximum of -inf, which would give NaN when subtracted from itself. No finite value may lie below it.
LOWEST = tl.constexpr(-(2 - 2.0**-23) * 2.0**127)


@triton.jit
def exp(x: tl.tensor) -> tl.tensor:
    """`tl.exp` spends three more instructions on subnormal results, which no sum with a term of 1 can notice."""
    return tl.exp2(x * 1.4426950408889634)


@triton.jit
def locate(
    M: tl.tensor, N: tl.tensor, ROWS: tl.constexpr, BLOCK: tl.constexpr, PEEL: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """This program's rows and whether each exists; the offset of each body; its first column; and its length."""
    program = tl.program_id(0).to(tl.int64)
    first, steps = program * ROWS, tl.arange(0, ROWS)
    # Dividing and multiplying may change nothing, but tells the compiler about the alignment.
    length = (tl.maximum(N - (VECTOR - 1), 0) if PEEL else N) // VECTOR * VECTOR
    if not PEEL:
        head, start = 0, first * N // VECTOR * VECTOR + steps.to(tl.int64) * length
    elif BLOCK <= _NARROW:
        offset = first * N + steps.to(tl.int64) * N
        head, start = -offset.to(tl.int32)[:, None] & (VECTOR - 1), ((offset + VECTOR - 1) >> 3) * VECTOR
    else:
        first = program // VECTOR * VECTOR * ROWS + program % VECTOR
        head = -(first * N).to(tl.int32) & (VECTOR - 1)
        start = (first * N + head) // VECTOR * VECTOR + steps.to(tl.int64) * (VECTOR * tl.cast(N, tl.int64))
        steps *= VECTOR
    live = steps < tl.minimum(M - first, VECTOR * ROWS).to(tl.int32)
    return first + steps, live[:, None], start[:, None], head, length


@triton.jit
def edge_columns(
    head: tl.tensor, length: tl.tensor, N: tl.tensor, live: tl.tensor, LANES: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The columns around each peeled body and whether each exists, as [a thread's slots, ROWS, LANES]."""
    slots = LANES * tl.arange(0, (2 * VECTOR + LANES - 1) // LANES)[:, None, None] + tl.arange(0, LANES)[None, None, :]
    return tl.broadcast(tl.where(slots < head, slots, slots + length), (slots < N - length) & live)


@triton.jit
def load_edge(ptr: tl.tensor, offsets: tl.tensor, mask: tl.tensor, other: tl.constexpr) -> tl.tensor:
    """Loaded flat, the slots go to the threads that hold their row.

    Call this before loading the body. Where two loads meet, Triton keeps the layout of the later one.
    """
    return tl.load(ptr + offsets.ravel(), mask=mask.ravel(), other=other).to(tl.float32).reshape(mask.shape)


@triton.jit
def store_edge(ptr: tl.tensor, offsets: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    tl.store(ptr + offsets.ravel(), values.ravel(), mask=mask.ravel())


@triton.jit
def _by_lane(x: tl.tensor, LANES: tl.constexpr) -> tl.tensor:
    return x.reshape(x.shape[0], x.shape[1] // (LANES * VECTOR), LANES, VECTOR)


@triton.jit
def lane_sums(x: tl.tensor, LANES: tl.constexpr) -> tl.tensor:
    """The sum of the columns that each thread holds, which needs no shuffle."""
    return tl.sum(tl.sum(_by_lane(x, LANES), 1), 2)


@triton.jit
def _lane_peaks(x: tl.tensor, LANES: tl.constexpr) -> tl.tensor:
    return tl.max(tl.max(_by_lane(x, LANES), 1), 2)


@triton.jit
def _fold_exponentials(peaks: tl.tensor, totals: tl.tensor, blocks: tl.tuple) -> tuple[tl.tensor, tl.tensor]:
    """Add the exponentials of `blocks` to each thread's running sum, which is held as total·exp(peak)."""
    LANES: tl.constexpr = peaks.shape[1]
    higher = peaks
    for at in tl.static_range(len(blocks)):
        higher = tl.maximum(higher, _lane_peaks(blocks[at], LANES))
    totals *= exp(peaks - higher)
    for at in tl.static_range(len(blocks)):
        totals += tl.sum(tl.sum(exp(_by_lane(blocks[at], LANES) - higher[:, None, :, None]), 1), 2)
    return higher, totals


@triton.jit
def exponential_sum(
    blocks: tl.tuple, edge: tl.tensor, body: tl.tensor, live: tl.tensor, length: tl.tensor,
    LANES: tl.constexpr, LOOP: tl.constexpr, PEEL: tl.constexpr, EVICTION: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Each row's maximum and its sum of exp(x − maximum), given its first blocks and its edge."""
    x = blocks[0]
    BLOCK: tl.constexpr = x.shape[1]
    FOLD: tl.constexpr = LOOP or len(blocks) > 1
    if FOLD:
        peaks = tl.full((x.shape[0], LANES), LOWEST, tl.float32)
        peaks, totals = _fold_exponentials(peaks, tl.zeros_like(peaks), blocks)
    else:
        peaks = _lane_peaks(x, LANES)
    if LOOP:
        for first in range(len(blocks) * BLOCK, length, BLOCK):
            cols = first + tl.arange(0, BLOCK)[None, :]
            more = tl.load(body + cols, mask=live & (cols < length), other=-float("inf"), eviction_policy=EVICTION)
            peaks, totals = _fold_exponentials(peaks, totals, (more.to(tl.float32),))
    peak = tl.max(tl.maximum(peaks, tl.max(edge, 0)) if PEEL else peaks, 1, keep_dims=True)
    sums = totals * exp(peaks - peak) if FOLD else lane_sums(exp(x - peak), LANES)
    if PEEL:
        sums += tl.sum(exp(edge - peak), 0)
    return peak, tl.sum(sums, 1, keep_dims=True)
