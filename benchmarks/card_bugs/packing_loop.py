"""One program packs each token's valid indices. The compiler merges the blocks of the loop's scalar stores wrongly.

The twin unrolls the loop.
"""

import sys

import torch
import triton
import triton.language as tl

FIXED = tl.constexpr("--fixed" in sys.argv)


@triton.jit
def pack_token(token, end, indices_ptr, table_ptr, counts_ptr, ends_ptr, packed_ptr, TOP: tl.constexpr):
    ranks = tl.arange(0, TOP)
    indices = tl.load(indices_ptr + token * TOP + ranks)
    count = tl.sum((indices >= 0).to(tl.int32))
    tl.store(counts_ptr + token, count)
    slots = tl.load(table_ptr + indices // 16, indices >= 0, 0) * 16 + indices % 16
    tl.store(packed_ptr + end + ranks, slots, ranks < count)
    tl.store(ends_ptr + token + 1, end + count)
    return end + count


@triton.jit
def pack(indices_ptr, table_ptr, counts_ptr, ends_ptr, packed_ptr, tokens, UNROLLED: tl.constexpr, TOP: tl.constexpr):
    tl.store(ends_ptr, 0)
    end = 0
    if FIXED:
        for token in tl.static_range(UNROLLED):
            end = pack_token(token, end, indices_ptr, table_ptr, counts_ptr, ends_ptr, packed_ptr, TOP)
    else:
        for token in range(tokens):
            end = pack_token(token, end, indices_ptr, table_ptr, counts_ptr, ends_ptr, packed_ptr, TOP)


TOKENS, TOP = 6, 64
lengths = torch.randint(1, TOP, (TOKENS,), device="cuda", dtype=torch.int32)
indices = torch.randint(0, 256, (TOKENS, TOP), device="cuda", dtype=torch.int32)
indices[torch.arange(TOP, device="cuda") >= lengths[:, None]] = -1
table = torch.randperm(16, device="cuda").int()
counts, ends, packed = (torch.zeros(n, device="cuda", dtype=torch.int32) for n in (TOKENS, TOKENS + 1, TOKENS * TOP))
pack[(1,)](indices, table, counts, ends, packed, TOKENS, TOKENS, TOP, num_warps=1)
valid = indices[indices >= 0]
torch.testing.assert_close(counts, lengths)
torch.testing.assert_close(ends[1:], lengths.cumsum(0).int())
torch.testing.assert_close(packed[: len(valid)], table[valid // 16] * 16 + valid % 16)
