"""Programs take rows from a shared counter until none is left. The twin deals the rows out in advance."""

import sys

import torch
import triton
import triton.language as tl

FIXED = tl.constexpr("--fixed" in sys.argv)


@triton.jit
def square_all(counter_ptr, out_ptr, count):
    item = tl.program_id(0) if FIXED else tl.atomic_add(counter_ptr, 1)
    while item < count:
        tl.store(out_ptr + item, item * item)
        item = item + tl.num_programs(0) if FIXED else tl.atomic_add(counter_ptr, 1)


counter, out = torch.zeros(1, device="cuda", dtype=torch.int32), torch.zeros(20, device="cuda", dtype=torch.int32)
square_all[(4,)](counter, out, 20)
torch.testing.assert_close(out, torch.arange(20, device="cuda", dtype=torch.int32) ** 2)
