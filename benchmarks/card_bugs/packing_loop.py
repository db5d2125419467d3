"""One program packs ragged rows. The compiler merges the blocks of the scalar stores in and before the loop wrongly.

The twin promises that the loop runs, which removes the branch around it.
"""

import sys

import torch
import triton
import triton.language as tl

FIXED = tl.constexpr("--fixed" in sys.argv)


@triton.jit
def pack(table_ptr, picks_ptr, packed_ptr, counts_ptr, ends_ptr, rows, WIDTH: tl.constexpr):
    at = tl.arange(0, WIDTH)
    end = 0
    tl.store(ends_ptr, 0)
    if FIXED:
        tl.assume(rows > 0)
    for row in range(rows):
        picks = tl.load(picks_ptr + row * WIDTH + at)
        count = tl.sum((picks >= 0).to(tl.int32), 0)
        tl.store(packed_ptr + end + at, tl.load(table_ptr + picks, picks >= 0, 0), at < count)
        end += count
        tl.store(counts_ptr + row, count)
        tl.store(ends_ptr + row + 1, end)


ints = {"device": "cuda", "dtype": torch.int32}
table, lengths = torch.arange(1000, 2000, **ints), torch.tensor([5, 64, 17, 1, 40, 9], **ints)
picks = torch.where(torch.arange(64, **ints) < lengths[:, None], torch.randint(0, 1000, (6, 64), **ints), -1)
packed, counts, ends = torch.zeros(int(lengths.sum()), **ints), torch.zeros(6, **ints), torch.zeros(7, **ints)
pack[(1,)](table, picks, packed, counts, ends, 6, 64, num_warps=1)
torch.testing.assert_close(packed, table[picks[picks >= 0]])
torch.testing.assert_close(counts, lengths)
torch.testing.assert_close(ends[1:], lengths.cumsum(0).int())
