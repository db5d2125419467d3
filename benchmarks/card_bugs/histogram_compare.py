"""Marks the experts that got a token. The compiler folds a signed comparison of a histogram to a constant."""

import sys

import torch
import triton
import triton.language as tl

FIXED = tl.constexpr("--fixed" in sys.argv)


@triton.jit
def busy_experts(chosen_ptr, busy_ptr, TOKENS: tl.constexpr, EXPERTS: tl.constexpr):
    counts = tl.histogram(tl.load(chosen_ptr + tl.arange(0, TOKENS)), EXPERTS)
    tl.store(busy_ptr + tl.arange(0, EXPERTS), counts != 0 if FIXED else counts > 0)


chosen = torch.randint(0, 40, (256,), device="cuda", dtype=torch.int32)
busy = torch.empty(64, device="cuda", dtype=torch.bool)
busy_experts[(1,)](chosen, busy, 256, 64)
torch.testing.assert_close(busy, torch.bincount(chosen, minlength=64) > 0)
