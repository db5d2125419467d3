"""A split-K matmul rounds each split up to whole tiles, and keeps the old count. The spare splits write nothing."""

import sys

import torch
import triton
import triton.language as tl

FIXED = tl.constexpr("--fixed" in sys.argv)


@triton.jit
def partial_products(x_ptr, w_ptr, parts_ptr, K, span, M: tl.constexpr, N: tl.constexpr, STEP: tl.constexpr):
    split, rows, cols = tl.program_id(0), tl.arange(0, M)[:, None], tl.arange(0, N)[None, :]
    if split * span < K:
        acc = tl.zeros((M, N), tl.float32)
        for start in range(split * span, (split + 1) * span, STEP):
            inner = start + tl.arange(0, STEP)
            acc = tl.dot(tl.load(x_ptr + rows * K + inner[None, :]), tl.load(w_ptr + inner[:, None] * N + cols), acc)
        tl.store(parts_ptr + (split * M + rows) * N + cols, acc)


@triton.jit
def add_splits(parts_ptr, y_ptr, SPLITS: tl.constexpr, SIZE: tl.constexpr):
    at = tl.arange(0, SIZE)
    parts = tl.load(parts_ptr + tl.arange(0, SPLITS)[:, None] * SIZE + at[None, :])  # fault: some were never written
    tl.store(y_ptr + at, tl.sum(parts, 0))


M, N, K, STEP, splits = 16, 32, 128, 64, 4
span = triton.cdiv(triton.cdiv(K, splits), STEP) * STEP
if FIXED:
    splits = triton.cdiv(K, span)
x = torch.randn(M, K, device="cuda", dtype=torch.float16)
w = torch.randn(K, N, device="cuda", dtype=torch.float16)
parts, y = torch.empty(splits, M, N, device="cuda"), torch.empty(M, N, device="cuda")
partial_products[(splits,)](x, w, parts, K, span, M, N, STEP)
add_splits[(1,)](parts, y, splits, M * N)
torch.testing.assert_close(y, x.float() @ w.float(), atol=1e-2, rtol=1e-2)
