"""Paged attention masks the keys past a sequence's end, but not the look-up of their blocks."""

import sys

import torch
import triton
import triton.language as tl

FIXED = tl.constexpr("--fixed" in sys.argv)


@triton.jit
def decode(q_ptr, k_ptr, v_ptr, table_ptr, lengths_ptr, out_ptr, width, PAGE: tl.constexpr, TILE: tl.constexpr):
    sequence, dims = tl.program_id(0), tl.arange(0, 32)
    q, length = tl.load(q_ptr + sequence * 32 + dims), tl.load(lengths_ptr + sequence)
    top, total, acc = float("-inf"), 0.0, tl.zeros((32,), tl.float32)
    for start in range(0, length, TILE):
        keys = start + tl.arange(0, TILE)
        live = keys < length
        blocks = tl.load(table_ptr + sequence * width + keys // PAGE, live if FIXED else None)  # fault: no mask
        tile = (blocks * PAGE + keys % PAGE)[:, None] * 32 + dims[None, :]
        scores = tl.where(live, tl.sum(tl.load(k_ptr + tile, live[:, None], 0.0) * q[None, :], 1), float("-inf"))
        new_top = tl.maximum(top, tl.max(scores))
        p, fade = tl.exp(scores - new_top), tl.exp(top - new_top)
        acc = acc * fade + tl.sum(p[:, None] * tl.load(v_ptr + tile, live[:, None], 0.0), 0)
        top, total = new_top, total * fade + tl.sum(p)
    tl.store(out_ptr + sequence * 32 + dims, acc / total)


PAGE, WIDTH = 16, 5
q, (k, v) = torch.randn(2, 32, device="cuda"), torch.randn(2, 2 * WIDTH, PAGE, 32, device="cuda")
table = torch.randperm(2 * WIDTH, device="cuda").view(2, WIDTH).int()
lengths = torch.tensor([40, 75], device="cuda", dtype=torch.int32)
out = torch.empty_like(q)
decode[(2,)](q, k, v, table, lengths, out, WIDTH, PAGE, 32)
past = torch.arange(WIDTH * PAGE, device="cuda") >= lengths[:, None, None]
p = (q[:, None] @ k[table].flatten(1, 2).mT).masked_fill(past, float("-inf")).softmax(-1)
torch.testing.assert_close(out, (p @ v[table].flatten(1, 2))[:, 0], atol=1e-4, rtol=1e-4)
