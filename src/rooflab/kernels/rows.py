"""What the row-wise kernels share: 128-bit loads at any width, and rows that several programs take together.

A row whose width is no multiple of 8 may start off a 16-byte boundary, and would be loaded an element at a time. So it
is peeled into an aligned body and a remainder: at most 7 elements before the body, and at most 7 after it.
LANES threads share a row. Each first adds up its own elements of both, so that one reduction across threads is enough.

A row that is longer than a block is looped over. Where rows are too few to fill the GPU, PARTS programs share a row:
they take its blocks in turn, and a second launch combines their partial sums.
"""

import triton
import triton.language as tl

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
def row_starts(N, ROWS: tl.constexpr, PEEL: tl.constexpr):
    """Where each of this program's rows starts, from the `base` that `locate` gives."""
    first = tl.program_id(0).to(tl.int64) * ROWS
    return tl.arange(0, ROWS)[:, None] * N + ((first * N % 8).to(tl.int32) if PEEL else 0)


@triton.jit
def locate(M, N, ROWS: tl.constexpr, LANES: tl.constexpr, PEEL: tl.constexpr, ALIGN: tl.constexpr = 8):
    """Where this program's ROWS rows lie in an [M, N] tensor. All offsets count elements.

    Returns `base, body, length, remainder, in_remainder`. `base` is a 64-bit offset into the tensor, and the other
    offsets are 32-bit ones from there. Each row's aligned middle starts at `body` and has `length` elements.
    `remainder` has the offsets of the elements before and after that, as [a thread's slots, ROWS, LANES], and
    `in_remainder` is their mask. Where programs share a row, the first one takes its remainder.
    Without PEEL, N must be a multiple of ALIGN, and the mask is a constant that removes the remainder's code.
    """
    first, start = tl.program_id(0).to(tl.int64) * ROWS, row_starts(N, ROWS, PEEL)
    exists = tl.arange(0, ROWS)[:, None] < (tl.minimum(M - first, ROWS).to(tl.int32) if ROWS > 1 else 1)
    head = -start & 7 if PEEL else 0
    # Dividing and multiplying tells the compiler about the alignment.
    length = tl.where(exists, tl.maximum(N - head, 0), 0) // ALIGN * ALIGN
    slots = LANES * tl.arange(0, (LANES + 15) // LANES)[:, None, None] + tl.arange(0, LANES)[None, None, :]
    remainder = start + tl.where(slots < head, slots, slots + length)
    if PEEL:
        in_remainder = slots < tl.where(exists & (tl.program_id(1) == 0), N - length, 0)
    else:
        in_remainder = tl.zeros(remainder.shape, tl.int1)
    return first * N // ALIGN * ALIGN, (start + head) // ALIGN * ALIGN, length, remainder, in_remainder


@triton.jit
def load_remainder(ptr, offsets, mask, other: tl.constexpr):
    """Loaded as a flat list, each element goes to a thread that holds its row.

    Load and store the remainder before the body: where two layouts meet, Triton keeps the later one.
    """
    return tl.load(ptr + offsets.ravel(), mask=mask.ravel(), other=other).to(tl.float32).reshape(mask.shape)


@triton.jit
def store_remainder(ptr, offsets, values, mask):
    tl.store(ptr + offsets.ravel(), values.ravel(), mask=mask.ravel())


@triton.jit
def _by_lane(x, LANES: tl.constexpr):
    RUN: tl.constexpr = min(8, x.shape[1])
    return x.reshape(x.shape[0], x.shape[1] // (RUN * LANES), LANES, RUN)


@triton.jit
def lane_sums(x, LANES: tl.constexpr):
    """The sum of the columns that each thread holds, as [ROWS, LANES]."""
    return tl.sum(tl.sum(_by_lane(x, LANES), 1), 2)


@triton.jit
def lane_peaks(x, LANES: tl.constexpr):
    return tl.max(tl.max(_by_lane(x, LANES), 1), 2)


@triton.jit
def row_sum(x, ends, PEEL: tl.constexpr):
    """The sum of each row's body `x` and remainder `ends`."""
    return tl.sum(lane_sums(x, ends.shape[2]) + tl.sum(ends, 0) if PEEL else x, 1, keep_dims=True)


@triton.jit
def row_max(x, ends, PEEL: tl.constexpr):
    return tl.max(tl.maximum(lane_peaks(x, ends.shape[2]), tl.max(ends, 0)) if PEEL else x, 1, keep_dims=True)


@triton.jit
def _part(PARTS: tl.constexpr):
    return tl.program_id(1) if PARTS > 1 else 0


@triton.jit
def own_blocks(N, BLOCK: tl.constexpr, PARTS: tl.constexpr):
    """How many blocks of a row are this program's."""
    return ((N - 1) // BLOCK + PARTS - _part(PARTS)) // PARTS


@triton.jit
def block_columns(step, BLOCK: tl.constexpr, PARTS: tl.constexpr):
    return (step * PARTS + _part(PARTS)) * BLOCK + tl.arange(0, BLOCK)[None, :]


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
def as_scalar(each_row):
    """The value of a program's only row. As a tensor, it could force its layout on every block that it is used with."""
    return tl.sum(each_row) if each_row.numel == 1 else each_row


@triton.jit
def join_exponentials(peaks, totals):
    """Merge each row's partial results: its maximum, and the sum of totals·exp(peaks − maximum)."""
    peak = tl.max(peaks, 1, keep_dims=True)
    return peak, tl.sum(totals * exp(peaks - peak), 1, keep_dims=True)


@triton.jit
def lane_exponentials(
    x_ptr, M, N, ROWS: tl.constexpr, BLOCK: tl.constexpr, PARTS: tl.constexpr, LANES: tl.constexpr, PEEL: tl.constexpr,
    UNROLL: tl.constexpr = 1,
):  # fmt: skip
    """The maximum of each thread's part of each row, and its sum of exp(x − maximum), for `join_exponentials`."""
    base, body, length, remainder, in_remainder = locate(M, N, ROWS, LANES, PEEL)
    ends = load_remainder(x_ptr + base, remainder, in_remainder, -float("inf"))
    peaks, totals = tl.full((ROWS, LANES), LOWEST, tl.float32), tl.zeros((ROWS, LANES), tl.float32)
    for step in tl.range(own_blocks(N, BLOCK, PARTS), loop_unroll_factor=UNROLL):
        cols = block_columns(step, BLOCK, PARTS)
        x = tl.load(x_ptr + base + (body + cols), mask=cols < length, other=-float("inf")).to(tl.float32)
        higher = tl.maximum(peaks, lane_peaks(x, LANES))
        terms = exp(_by_lane(x, LANES) - higher[:, None, :, None])
        peaks, totals = higher, totals * exp(peaks - higher) + tl.sum(tl.sum(terms, 1), 2)
    if PEEL:
        higher = tl.maximum(peaks, tl.max(ends, 0))
        peaks, totals = higher, totals * exp(peaks - higher) + tl.sum(exp(ends - higher), 0)
    return peaks, totals
