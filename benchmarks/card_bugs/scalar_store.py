"""Two reductions share a launch and a tile. The scalar one masks its sum but not its store, so every row stores."""

import sys

import torch
import triton
import triton.language as tl

FIXED = tl.constexpr("--fixed" in sys.argv)


@triton.jit
def two_norms(x_ptr, y_ptr, one_ptr, many_ptr, ROWS: tl.constexpr, WIDTH: tl.constexpr):
    rows, cols = tl.arange(0, ROWS)[:, None], tl.arange(0, WIDTH)[None, :]
    if tl.program_id(0) == 0:
        x = tl.load(x_ptr + cols)
        norm = tl.sqrt(tl.sum(tl.where(rows < 1, x * x, 0.0), 1, keep_dims=True))
        tl.store(one_ptr + tl.zeros_like(rows), norm, rows < 1 if FIXED else None)  # fault: many values, one address
    else:
        y = tl.load(y_ptr + rows * WIDTH + cols)
        tl.store(many_ptr + rows, tl.sqrt(tl.sum(y * y, 1, keep_dims=True)))


x, y = torch.randn(4, device="cuda"), torch.randn(16, 4, device="cuda")
one, many = torch.empty((), device="cuda"), torch.empty(16, device="cuda")
two_norms[(2,)](x, y, one, many, 16, 4, num_warps=1)
torch.testing.assert_close(many, y.norm(dim=-1))
torch.testing.assert_close(one, x.norm())
