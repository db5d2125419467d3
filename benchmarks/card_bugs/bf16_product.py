"""On RDNA a product of bf16 values compiles to a dot instruction, which truncates. The twin multiplies in fp32."""

import sys

import torch
import triton
import triton.language as tl

FIXED = tl.constexpr("--fixed" in sys.argv)


@triton.jit
def gate(x_ptr, g_ptr, y_ptr, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x, g = tl.load(x_ptr + at), tl.load(g_ptr + at)
    if FIXED:
        x, g = x.to(tl.float32), g.to(tl.float32)
    tl.store(y_ptr + at, x * g)


x, g = torch.randn(2, 4096, device="cuda", dtype=torch.bfloat16)
y = torch.empty_like(x)
gate[(4,)](x, g, y, 1024)
torch.testing.assert_close(y, x * g, atol=0, rtol=1e-3)
