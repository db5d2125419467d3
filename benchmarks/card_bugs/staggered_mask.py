"""Programs add to the output's tiles in staggered orders, but mask the ragged tile by the step, not by the tile."""

import sys

import torch
import triton
import triton.language as tl

FIXED = tl.constexpr("--fixed" in sys.argv)


@triton.jit
def down_projection(h_ptr, w_ptr, y_ptr, N, K, ROWS: tl.constexpr, TILE: tl.constexpr):
    rows, lanes = tl.arange(0, ROWS), tl.arange(0, TILE)
    inner = tl.program_id(0) * TILE + lanes
    h = tl.load(h_ptr + rows[:, None] * N + inner[None, :])
    tiles = tl.cdiv(K, TILE)
    for step in range(tiles):
        cols = (tl.program_id(0) + step) % tiles * TILE + lanes
        w = tl.load(w_ptr + inner[:, None] * K + cols[None, :], cols[None, :] < K, 0.0)
        inside = (cols if FIXED else step * TILE + lanes) < K  # fault: the mask of another tile
        tl.atomic_add(y_ptr + rows[:, None] * K + cols[None, :], tl.dot(h, w), inside[None, :], "relaxed")  # fault


ROWS, N, K = 16, 96, 80
h = torch.randn(ROWS, N, device="cuda", dtype=torch.float16)
w = torch.randn(N, K, device="cuda", dtype=torch.float16)
y = torch.zeros(ROWS, K, device="cuda")
down_projection[(N // 32,)](h, w, y, N, K, ROWS, 32)
torch.testing.assert_close(y, h.float() @ w.float(), atol=1e-2, rtol=1e-2)
