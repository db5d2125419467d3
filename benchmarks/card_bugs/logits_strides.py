"""An indexer scores each cached key for each head. The strides are 32-bit, and the scores have over 2**31 elements."""

import sys

import torch
import triton
import triton.language as tl

FIXED = tl.constexpr("--fixed" in sys.argv)


@triton.jit
def score_keys(q_ptr, k_ptr, out_ptr, head_stride, batch_stride, HEADS: tl.constexpr, DIM: tl.constexpr):
    batch, keys = tl.program_id(0), tl.program_id(1) * 64 + tl.arange(0, 64)
    heads, dims = tl.arange(0, HEADS), tl.arange(0, DIM)
    q = tl.load(q_ptr + (batch * HEADS + heads[:, None]) * DIM + dims[None, :])
    k = tl.load(k_ptr + keys[None, :] * DIM + dims[:, None])
    if FIXED:
        head_stride = head_stride.to(tl.int64)
    at = heads[:, None] * head_stride + batch * batch_stride + keys[None, :]  # fault: a 32-bit product
    tl.store(out_ptr + at, tl.maximum(tl.dot(q, k), 0))  # fault


HEADS, BATCH, LONGEST, LENGTH, DIM = 64, 256, 163840, 128, 128
q = torch.randn(BATCH, HEADS, DIM, device="cuda", dtype=torch.float16)
k = torch.randn(LENGTH, DIM, device="cuda", dtype=torch.float16)
out = torch.empty(HEADS, BATCH, LONGEST, device="cuda")
score_keys[(BATCH, LENGTH // 64)](q, k, out, out.stride(0), out.stride(1), HEADS, DIM)
expected = (q.float() @ k.float().T).relu().transpose(0, 1)
torch.testing.assert_close(out[:, :, :LENGTH], expected, atol=1e-2, rtol=1e-2)
