"""What the matrix products share: which program takes which tile, and splitting K.

Tiles run in rounds, one to a CU. Those left over for a last round would keep few CUs busy, so each may be cut into
SPLIT_K parts along K, which a second launch adds. Atomics would save that launch, but their order changes the last
bit from run to run.
"""

from typing import Any

import torch
import triton
import triton.language as tl

from rooflab.kernels.launch import cdiv, family, launch, target_of
from rooflab.kernels.workload import Config

INT32_ELEMENTS = 2**31 - 2**20  # Leaves room for a tile that hangs over the end.
MOST_PARTS = tl.constexpr(8)


@triton.jit
def by_xcd(program, programs, XCDS: tl.constexpr):
    """Consecutive programs land on different XCDs, each with its own L2: renumber them so that each XCD has a run."""
    xcd = program % XCDS
    return xcd * (programs // XCDS) + tl.minimum(xcd, programs % XCDS) + program // XCDS


@triton.jit
def own_work(parts_ptr, whole, cut, share, K, BLOCK_K: tl.constexpr, XCDS: tl.constexpr):
    """This program's tile, its first k and its steps, and its slot among the parts, which is -1 for a whole tile.

    The first `whole` programs take a tile each. The others take `share` steps of one of the `cut` tiles after those.
    """
    program, steps = tl.program_id(0), tl.cdiv(K, BLOCK_K)
    tile, first, slot = by_xcd(program, whole, XCDS), 0, -1
    if parts_ptr is not None and program >= whole:
        slot = by_xcd(program - whole, tl.num_programs(0) - whole, XCDS)
        tile, first = whole + slot % cut, slot // cut * share
        steps = tl.minimum(steps - first, share)
    # The maximum tells the compiler that the loop runs, so that the accumulator is set on one path only.
    return tile, first * BLOCK_K, tl.maximum(steps, 1), slot


@triton.jit
def tile_corner(tile, M, N, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, GROUP_M: tl.constexpr, INDEX: tl.constexpr):
    """A tile's first row and column. Tiles that run together are neighbours, and so share their operands in L2."""
    tiles_m, tiles_n = tl.cdiv(M, BLOCK_M), tl.cdiv(N, BLOCK_N)
    first_m, within = tile // (GROUP_M * tiles_n) * GROUP_M, tile % (GROUP_M * tiles_n)
    height = tl.minimum(tiles_m - first_m, GROUP_M)
    return (first_m + within % height).to(INDEX) * BLOCK_M, (within // height).to(INDEX) * BLOCK_N


@triton.jit
def to_load(rows, count):
    """Which row to load for each of `rows`, and whether to.

    Rows past the end wrap round, since masked loads are slower on Hopper. But where there are only a few, many loads
    of the same ones would be slower still.
    """
    return rows % count, rows - tl.where(count > 64, rows.numel, 0) < count


@triton.jit
def store_tile(out_ptr, stride_m, stride_n, parts_ptr, slot, total, rows, cols, M, N):
    if parts_ptr is not None and slot >= 0:
        offsets = tl.arange(0, total.shape[0])[:, None] * total.shape[1] + tl.arange(0, total.shape[1])[None, :]
        tl.store(parts_ptr + slot * total.numel + offsets, total, mask=rows < M)
    else:
        tl.store(out_ptr + (rows * stride_m + cols * stride_n), total, mask=(rows < M) & (cols < N))


@triton.jit(do_not_specialize=["whole", "split"])
def add_parts_kernel(
    out_ptr, stride_m, stride_n, parts_ptr, M, N, whole, split,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, GROUP_M: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
):  # fmt: skip
    row, col = tile_corner(whole + tl.program_id(0), M, N, BLOCK_M, BLOCK_N, GROUP_M, tl.int64)
    rows = tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]
    cols = tl.program_id(2) * COLS + tl.arange(0, COLS)[None, :]
    total = tl.zeros((ROWS, COLS), tl.float32)
    for part in tl.static_range(MOST_PARTS):
        offsets = ((part * tl.num_programs(0) + tl.program_id(0)) * BLOCK_M + rows) * BLOCK_N + cols
        total += tl.load(parts_ptr + offsets, mask=row + rows < tl.where(part < split, M, 0), other=0)
    rows, cols = row + rows, col + cols
    tl.store(out_ptr + (rows * stride_m + cols * stride_n), total, mask=(rows < M) & (cols < N))


def is_aligned(x: torch.Tensor) -> bool:
    """Whether the compiler can tell that `x` is made of contiguous runs that start and end on 16 bytes."""
    steps = [length if stride == 1 else stride for length, stride in zip(x.shape, x.stride(), strict=True)]
    return 1 in x.stride() and not any(each % 16 for each in (x.data_ptr(), *steps))


def launch_tiles(
    kernel: Any, operands: tuple, out: torch.Tensor, strides: tuple[int, int], M: int, N: int, K: int, reach: int,
    config: Config,
) -> None:  # fmt: skip
    """Launch a product that fills `out`, as [M, N] with `strides`. `reach` is the largest offset into an operand."""
    config, target = dict(config), target_of(out)
    # In RDNA3's pipelined loop of narrow loads, Triton 3.9 waits for its LDS stores only after the barrier: a race.
    if family(target) == "gfx11" and not all(is_aligned(each) for each in operands if torch.is_tensor(each)):
        config["num_stages"] = 1
    m, n, k, split = config["BLOCK_M"], config["BLOCK_N"], config["BLOCK_K"], config.pop("SPLIT_K", 1)
    tiles, cut, share, parts = cdiv(M, m) * cdiv(N, n), 0, 0, None
    if split > 1 and (cut := tiles % target.multiprocessors):
        share = cdiv(K, k * min(split, MOST_PARTS.value))
        split = cdiv(K, k * share)
        parts = out.new_empty(cut * split * m * n, dtype=torch.float32)
    whole = tiles - cut
    # 64-bit offsets cost registers, and AMD's buffer loads.
    index = tl.int32 if reach < INT32_ELEMENTS > M * N else tl.int64
    arguments = (out, *strides, parts, M, N, K, whole, cut, share, K % k == 0, target.xcds, index)
    launch(kernel, (whole + cut * split,), *operands, *arguments, **config)
    if cut:
        cols = n if strides[1] == 1 else min(n, 16)  # A program's stores are to be long runs in `out`.
        rows = min(m, cdiv(1024, cols))
        grid = (cut, cdiv(min(M, m), rows), cdiv(min(N, n), cols))
        launch(add_parts_kernel, grid, out, *strides, parts, M, N, whole, split, m, n, config["GROUP_M"], rows, cols)
