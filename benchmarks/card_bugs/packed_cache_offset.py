"""Keys go into one layer's view of a cache whose blocks hold all layers. A block's number times that stride wraps."""

import sys

import torch
import triton
import triton.language as tl

FIXED = tl.constexpr("--fixed" in sys.argv)


@triton.jit
def insert_keys(keys_ptr, slots_ptr, cache_ptr, block_stride, PAGE: tl.constexpr, DIM: tl.constexpr):
    token, dims = tl.program_id(0), tl.arange(0, DIM)
    slot = tl.load(slots_ptr + token)
    block = slot // PAGE
    if FIXED:
        block = block.to(tl.int64)
    key = tl.load(keys_ptr + token * DIM + dims)
    tl.store(cache_ptr + block * block_stride + slot % PAGE * DIM + dims, key)  # fault: a 32-bit product


BLOCKS, LAYERS, PAGE, DIM = 8192, 61, 64, 128
cache = torch.empty(BLOCKS, LAYERS, PAGE, DIM, device="cuda", dtype=torch.bfloat16)[:, 3]
keys = torch.randn(48, DIM, device="cuda", dtype=torch.bfloat16)
slots = torch.randperm(BLOCKS, device="cuda")[:48].int() * PAGE + 5
insert_keys[(48,)](keys, slots, cache, cache.stride(0), PAGE, DIM)
torch.testing.assert_close(cache[slots // PAGE, slots % PAGE], keys)
