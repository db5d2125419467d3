"""A gather takes buffer loads if its cache is under 2 GiB, but measures a strided view by its elements, not its span.

Past 2 GiB the card returns zeros, and past 4 GiB another block.
"""

import sys

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

FIXED = gl.constexpr("--fixed" in sys.argv)


@gluon.jit
def gather_rows(cache_ptr, blocks_ptr, out_ptr, block_stride, BUFFER: gl.constexpr):
    at = gl.arange(0, 512, gl.BlockedLayout([8], [64], [1], [0]))
    block = gl.load(blocks_ptr + gl.program_id(0))
    if BUFFER:
        row = gl.amd.cdna3.buffer_load(cache_ptr, block * block_stride + at)  # fault: out of the descriptor's reach
    else:
        row = gl.load(cache_ptr + block.to(gl.int64) * block_stride + at)
    gl.store(out_ptr + gl.program_id(0) * 512 + at, row)


pool = torch.randint(0, 256, (4096, 2800, 512), device="cuda", dtype=torch.uint8)
cache = pool[:, 0]
size = len(cache) * cache.stride(0) if FIXED else cache.numel()
blocks = torch.randint(0, len(cache), (32,), device="cuda", dtype=torch.int32)
out = torch.empty(32, 512, device="cuda", dtype=torch.uint8)
gather_rows[(32,)](cache, blocks, out, cache.stride(0), size < 2**31 - 1, num_warps=1)
torch.testing.assert_close(out, cache[blocks])
