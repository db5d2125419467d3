"""Paged attention works out the stride of a block from its size. The cache interleaves keys and values by block."""

import sys

import torch
import triton
import triton.language as tl

FIXED = tl.constexpr("--fixed" in sys.argv)


@triton.jit
def decode(q_ptr, k_ptr, v_ptr, table_ptr, out_ptr, block_stride, LENGTH: tl.constexpr, PAGE: tl.constexpr):
    sequence, keys, dims = tl.program_id(0), tl.arange(0, LENGTH), tl.arange(0, 32)
    blocks = tl.load(table_ptr + sequence * (LENGTH // PAGE) + keys // PAGE)
    starts = blocks * (block_stride if FIXED else PAGE * 32)  # fault: only a contiguous cache has this stride
    tile = (starts + keys % PAGE * 32)[:, None] + dims[None, :]
    k, v = tl.load(k_ptr + tile), tl.load(v_ptr + tile)  # fault
    scores = tl.sum(k * tl.load(q_ptr + sequence * 32 + dims)[None, :], 1)
    p = tl.exp(scores - tl.max(scores))
    tl.store(out_ptr + sequence * 32 + dims, tl.sum(p[:, None] * v, 0) / tl.sum(p))


BLOCKS, PAGE, LENGTH = 12, 16, 64
k, v = torch.randn(BLOCKS, 2, PAGE, 32, device="cuda").unbind(1)
q = torch.randn(2, 32, device="cuda")
table = torch.randperm(BLOCKS, device="cuda")[:8].view(2, 4).int()
out = torch.empty_like(q)
decode[(2,)](q, k, v, table, out, k.stride(0), LENGTH, PAGE)
expected = (q[:, None] @ k[table].flatten(1, 2).mT).softmax(-1) @ v[table].flatten(1, 2)
torch.testing.assert_close(out, expected[:, 0], atol=1e-4, rtol=1e-4)
