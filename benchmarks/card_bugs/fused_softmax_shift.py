"""Attention scales its largest score with a multiplication, and each score with an FMA, which rounds only once.

For large inputs the largest score then exceeds its own maximum by hundreds, and its exponential is infinite.
"""

import sys

import torch
import triton
import triton.language as tl

FIXED = tl.constexpr("--fixed" in sys.argv)


@triton.jit
def attend(q_ptr, k_ptr, v_ptr, out_ptr, scale, SIZE: tl.constexpr):
    rows, cols = tl.arange(0, SIZE)[:, None], tl.arange(0, SIZE)[None, :]
    scores = tl.dot(tl.load(q_ptr + rows * SIZE + cols), tl.load(k_ptr + cols * SIZE + rows))
    top = tl.max(scores, 1, keep_dims=True)
    p = tl.exp2((scores - top) * scale if FIXED else scores * scale - top * scale)  # fault: contracted to an FMA
    out = tl.dot(p.to(tl.bfloat16), tl.load(v_ptr + rows * SIZE + cols)) / tl.sum(p, 1, keep_dims=True)
    tl.store(out_ptr + rows * SIZE + cols, out)


q, k, v = torch.randn(3, 16, 16, device="cuda", dtype=torch.bfloat16)
q, k = q * 1e5, k * 1e5
out = torch.empty(16, 16, device="cuda")
attend[(1,)](q, k, v, out, 0.25 * 1.442695, 16, num_warps=1)
expected = (q.float() @ k.float().T * 0.25).softmax(-1) @ v.float()
torch.testing.assert_close(out, expected, atol=2e-2, rtol=2e-2)
