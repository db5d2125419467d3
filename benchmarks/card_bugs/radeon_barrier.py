"""A row is stored to scratch memory, reduced, and loaded again by other waves.

On RDNA, the reduction's barrier does not wait for the stores. The twin adds a barrier that does.
"""

import sys

import torch
import triton
import triton.language as tl

FIXED = tl.constexpr("--fixed" in sys.argv)


@triton.jit
def rotate_normalized(x_ptr, scratch_ptr, y_ptr, WIDTH: tl.constexpr):
    start, cols = tl.program_id(0) * WIDTH, tl.arange(0, WIDTH)
    e = tl.exp(tl.load(x_ptr + start + cols))
    tl.store(scratch_ptr + start + cols, e)
    total = tl.sum(e)
    if FIXED:
        tl.debug_barrier()
    tl.store(y_ptr + start + cols, tl.load(scratch_ptr + start + (cols + WIDTH // 2) % WIDTH) / total)


x = torch.randn(4, 256, device="cuda")
scratch, y = torch.empty_like(x), torch.empty_like(x)
rotate_normalized[(4,)](x, scratch, y, 256)
torch.testing.assert_close(y, x.softmax(-1).roll(128, -1))
