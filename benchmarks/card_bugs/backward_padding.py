"""Attention's backward pass leaves the probabilities of padded keys unmasked, since those keys load as zero.

Where all of a query's real scores are very negative, a score of zero has an infinite probability.
"""

import sys

import torch
import triton
import triton.language as tl

FIXED = tl.constexpr("--fixed" in sys.argv)


@triton.jit
def query_gradient(q_ptr, k_ptr, v_ptr, dout_ptr, lse_ptr, delta_ptr, dq_ptr, length, SIZE: tl.constexpr):
    at = tl.arange(0, SIZE)
    tile, live = at[:, None] * SIZE + at[None, :], at < length
    k, v = tl.load(k_ptr + tile, live[:, None], 0.0), tl.load(v_ptr + tile, live[:, None], 0.0)
    p = tl.exp(tl.dot(tl.load(q_ptr + tile), k.T) - tl.load(lse_ptr + at)[:, None])  # fault: padding is not masked
    if FIXED:
        p = tl.where(live[None, :], p, 0.0)
    ds = p * (tl.dot(tl.load(dout_ptr + tile), v.T) - tl.load(delta_ptr + at)[:, None])
    tl.store(dq_ptr + tile, tl.dot(ds.to(tl.float16), k))  # fault: infinity times zero


SIZE, LENGTH = 32, 21
q, dout = torch.randn(2, SIZE, SIZE, device="cuda", dtype=torch.float16) / 4
k, v = torch.randn(2, LENGTH, SIZE, device="cuda", dtype=torch.float16)
k[:, 0], q[5, 0] = 6, -4
exact = q.float().requires_grad_()
scores = exact @ k.float().T
out = scores.softmax(-1) @ v.float()
out.backward(dout.float())
lse, delta = scores.detach().logsumexp(-1), (out.detach() * dout).sum(-1)
dq = torch.empty(SIZE, SIZE, device="cuda")
query_gradient[(1,)](q, k, v, dout, lse, delta, dq, LENGTH, SIZE)
torch.testing.assert_close(dq, exact.grad, atol=2e-2, rtol=2e-2)
