"""A matmul that keeps a partial product for each slice of K. The offset into those passes 32 bits."""

import sys

import torch
import triton
import triton.language as tl

FIXED = tl.constexpr("--fixed" in sys.argv)


@triton.jit
def partial_products(a_ptr, b_ptr, parts_ptr, M, N, K, TILE: tl.constexpr):
    rows = tl.program_id(0) * TILE + tl.arange(0, TILE)
    cols = tl.program_id(1) * TILE + tl.arange(0, TILE)
    part = tl.program_id(2)
    inner = part * 32 + tl.arange(0, 32)
    a = tl.load(a_ptr + rows[:, None] * K + inner[None, :])
    b = tl.load(b_ptr + inner[:, None] * N + cols[None, :])
    if FIXED:
        part = part.to(tl.int64)
    tl.store(parts_ptr + (part * M + rows[:, None]) * N + cols[None, :], tl.dot(a, b))  # fault: a 32-bit offset


M, N, K = 16384, 8192, 1024
a = torch.randn(M, K, device="cuda", dtype=torch.float16)
b = torch.randn(K, N, device="cuda", dtype=torch.float16)
parts = torch.empty(K // 32, M, N, device="cuda")
partial_products[(M // 128, N // 128, K // 32)](a, b, parts, M, N, K, 128)
torch.testing.assert_close(parts.sum(0), a.float() @ b.float(), atol=1e-2, rtol=1e-2)
