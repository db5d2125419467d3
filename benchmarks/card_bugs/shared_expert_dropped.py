"""A shared expert is appended to the routed ones, but tokens are grouped by the old count, so its share is lost."""

import sys

import torch
import triton
import triton.language as tl

FIXED = tl.constexpr("--fixed" in sys.argv)


@triton.jit
def grouped_matmul(x_ptr, w_ptr, groups_ptr, y_ptr, TOP: tl.constexpr, ROOM: tl.constexpr, DIM: tl.constexpr):
    expert, dims = tl.program_id(0), tl.arange(0, DIM)
    pairs = tl.load(groups_ptr + expert * ROOM + tl.arange(0, ROOM))[:, None]
    x = tl.load(x_ptr + pairs // TOP * DIM + dims[None, :], pairs >= 0, 0.0)
    w = tl.load(w_ptr + (expert * DIM + dims[:, None]) * DIM + dims[None, :])
    tl.store(y_ptr + pairs * DIM + dims[None, :], tl.dot(x, w), pairs >= 0)  # fault: never for the shared expert


TOKENS, ROUTED, DIM = 16, 4, 32
x = torch.randn(TOKENS, DIM, device="cuda", dtype=torch.float16)
w = torch.randn(ROUTED + 1, DIM, DIM, device="cuda", dtype=torch.float16)
chosen = torch.randint(0, ROUTED, (TOKENS, 2), device="cuda")
chosen[:, 1] = ROUTED
experts = len(w) if FIXED else ROUTED  # fault: one too few
groups = torch.full((experts, TOKENS), -1, device="cuda", dtype=torch.int32)
for expert in range(experts):
    pairs = (chosen.flatten() == expert).nonzero()[:, 0]
    groups[expert, : len(pairs)] = pairs
y = torch.zeros(TOKENS, 2, DIM, device="cuda")
grouped_matmul[(experts,)](x, w, groups, y, 2, TOKENS, DIM)
expected = torch.einsum("ti,teio->to", x.float(), w[chosen].float())
torch.testing.assert_close(y.sum(1), expected, atol=1e-2, rtol=1e-2)
