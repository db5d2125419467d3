"""A plain fp32 matmul, for which the ping-pong schedule passes a barrier with LDS reads in flight.

Other waves then overwrite what is being read. The twin turns the schedule off.
"""

import sys

import torch
import triton
import triton.language as tl

FIXED = tl.constexpr("--fixed" in sys.argv)


@triton.jit
def matmul(a_ptr, b_ptr, c_ptr, SIZE: tl.constexpr, TILE: tl.constexpr, STEP: tl.constexpr):
    rows = tl.program_id(0) * TILE + tl.arange(0, TILE)[:, None]
    cols = tl.program_id(1) * TILE + tl.arange(0, TILE)[None, :]
    acc = tl.zeros((TILE, TILE), tl.float32)
    for step in range(SIZE // STEP):
        inner = step * STEP + tl.arange(0, STEP)
        a = tl.load(a_ptr + rows * SIZE + inner[None, :])
        b = tl.load(b_ptr + inner[:, None] * SIZE + cols)
        acc = tl.dot(a, b, acc, input_precision="ieee")
    tl.store(c_ptr + rows * SIZE + cols, acc)


if FIXED:
    triton.knobs.amd.use_block_pingpong = False
a, b = torch.randn(2, 256, 256, device="cuda")
c = torch.empty_like(a)
matmul[(2, 2)](a, b, c, 256, 128, 64, num_warps=8, num_stages=2)
torch.testing.assert_close(c, a @ b, atol=1e-3, rtol=1e-3)
