"""With experts spread over GPUs, the router's global numbers index the weights of this GPU's experts."""

import sys

import torch
import triton
import triton.language as tl

FIXED = tl.constexpr("--fixed" in sys.argv)


@triton.jit
def apply_experts(x_ptr, w_ptr, experts_ptr, y_ptr, DIM: tl.constexpr):
    token, dims = tl.program_id(0), tl.arange(0, DIM)
    expert = tl.load(experts_ptr + token)
    y = tl.zeros((DIM,), tl.float32)
    if expert >= 0:
        w = tl.load(w_ptr + (expert * DIM + dims[:, None]) * DIM + dims[None, :])  # fault: a global number
        y = tl.sum(w * tl.load(x_ptr + token * DIM + dims)[None, :], 1)
    tl.store(y_ptr + token * DIM + dims, y)


TOKENS, EXPERTS, LOCAL, DIM = 12, 16, 4, 32
x, w = torch.randn(TOKENS, DIM, device="cuda"), torch.randn(LOCAL, DIM, DIM, device="cuda")
routed = torch.randint(0, EXPERTS, (TOKENS,), device="cuda", dtype=torch.int32)
local = torch.where(routed < LOCAL, routed, -1)
y = torch.empty_like(x)
apply_experts[(TOKENS,)](x, w, local if FIXED else routed, y, DIM)
expected = (w[local] @ x[:, :, None])[:, :, 0] * (local >= 0)[:, None]
torch.testing.assert_close(y, expected, atol=1e-4, rtol=1e-4)
