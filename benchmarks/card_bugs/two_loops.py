"""One loop stores a layer's activations, and the next loads them for the second layer, with no barrier between."""

import sys

import torch
import triton
import triton.language as tl

FIXED = tl.constexpr("--fixed" in sys.argv)


@triton.jit
def two_layers(x_ptr, w1_ptr, w2_ptr, hidden_ptr, y_ptr, width, TILE: tl.constexpr, STEP: tl.constexpr):
    rows, lanes = tl.program_id(0) * TILE + tl.arange(0, TILE)[:, None], tl.arange(0, TILE)
    x = tl.load(x_ptr + rows * TILE + lanes[None, :])
    for start in range(0, width, STEP):
        cols = start + tl.arange(0, STEP)[None, :]
        w1 = tl.load(w1_ptr + lanes[:, None] * width + cols)
        tl.store(hidden_ptr + rows * width + cols, tl.maximum(tl.dot(x, w1), 0))  # fault
    if FIXED:
        tl.debug_barrier()
    y = tl.zeros((TILE, TILE), tl.float32)
    for start in range(0, width, TILE):
        hidden = tl.load(hidden_ptr + rows * width + start + lanes[None, :])  # fault: other waves stored these
        y = tl.dot(hidden, tl.load(w2_ptr + (start + lanes[:, None]) * TILE + lanes[None, :]), y)
    tl.store(y_ptr + rows * TILE + lanes[None, :], y)


ROWS, TILE, WIDTH = 128, 64, 64
x = torch.randn(ROWS, TILE, device="cuda", dtype=torch.float16)
w1 = torch.randn(TILE, WIDTH, device="cuda", dtype=torch.float16) / 8
w2 = torch.randn(WIDTH, TILE, device="cuda", dtype=torch.float16) / 8
hidden, y = torch.empty(ROWS, WIDTH, device="cuda", dtype=torch.float16), torch.empty(ROWS, TILE, device="cuda")
two_layers[(ROWS // TILE,)](x, w1, w2, hidden, y, WIDTH, TILE, 32, num_warps=8, num_stages=1)
torch.testing.assert_close(y, (x.float() @ w1.float()).relu() @ w2.float(), atol=2e-2, rtol=2e-2)
