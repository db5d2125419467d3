"""Attention in splits, for several new tokens. A split that the causal mask hides wholly gives 0 / 0.

The merge gives that split a weight of zero, and zero times NaN is NaN.
"""

import sys

import torch
import triton
import triton.language as tl

FIXED = tl.constexpr("--fixed" in sys.argv)


@triton.jit
def attend_split(q_ptr, k_ptr, v_ptr, parts_ptr, lse_ptr, length, SPAN: tl.constexpr, DIM: tl.constexpr):
    query, split, dims = tl.program_id(0), tl.program_id(1), tl.arange(0, DIM)
    keys = split * SPAN + tl.arange(0, SPAN)
    tile, stored = keys[:, None] * DIM + dims[None, :], keys[:, None] < length
    scores = tl.sum(tl.load(k_ptr + tile, stored, 0.0) * tl.load(q_ptr + query * DIM + dims)[None, :], 1)
    scores = tl.where(keys <= length - tl.num_programs(0) + query, scores, float("-inf"))
    top = tl.max(scores)
    p = tl.where(top == float("-inf"), 0.0, tl.exp(scores - top))
    total, at = tl.sum(p), query * tl.num_programs(1) + split
    mean = tl.sum(p[:, None] * tl.load(v_ptr + tile, stored, 0.0), 0) / total  # fault: NaN for a hidden split
    tl.store(parts_ptr + at * DIM + dims, mean)
    tl.store(lse_ptr + at, top + tl.log(total))


@triton.jit
def merge_splits(parts_ptr, lse_ptr, out_ptr, SPLITS: tl.constexpr, DIM: tl.constexpr):
    at, dims = tl.program_id(0) * SPLITS + tl.arange(0, SPLITS), tl.arange(0, DIM)
    lse = tl.load(lse_ptr + at)
    parts = tl.load(parts_ptr + at[:, None] * DIM + dims[None, :])
    weights = tl.exp(lse - tl.max(lse))
    if FIXED:
        parts = tl.where(lse[:, None] == float("-inf"), 0.0, parts)
    merged = tl.sum(weights[:, None] * parts, 0)  # fault: a weight of zero does not drop a NaN
    tl.store(out_ptr + tl.program_id(0) * DIM + dims, merged / tl.sum(weights))


NEW, LENGTH, SPAN, SPLITS, DIM = 4, 50, 16, 4, 32
q, (k, v) = torch.randn(NEW, DIM, device="cuda"), torch.randn(2, LENGTH, DIM, device="cuda")
parts, lse = torch.empty(NEW, SPLITS, DIM, device="cuda"), torch.empty(NEW, SPLITS, device="cuda")
out = torch.empty_like(q)
attend_split[(NEW, SPLITS)](q, k, v, parts, lse, LENGTH, SPAN, DIM)
merge_splits[(NEW,)](parts, lse, out, SPLITS, DIM)
hidden = torch.ones(NEW, LENGTH, device="cuda", dtype=torch.bool).triu(LENGTH - NEW + 1)
expected = (q @ k.T).masked_fill(hidden, float("-inf")).softmax(-1) @ v
torch.testing.assert_close(out, expected, atol=1e-4, rtol=1e-4)
