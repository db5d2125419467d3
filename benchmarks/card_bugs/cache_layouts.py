"""One kernel writes a cache's blocks token by token, and another reads them as tiles of 16 tokens by 16 channels."""

import sys

import torch
import triton
import triton.language as tl

FIXED = tl.constexpr("--fixed" in sys.argv)


@triton.jit
def tiled(slot, dims, DIM: tl.constexpr):
    return slot // 16 * 16 * DIM + dims // 16 * 256 + slot % 16 * 16 + dims % 16


@triton.jit
def write_keys(keys_ptr, slots_ptr, cache_ptr, DIM: tl.constexpr):
    slot, dims = tl.load(slots_ptr + tl.program_id(0)), tl.arange(0, DIM)
    at = tiled(slot, dims, DIM) if FIXED else slot * DIM + dims  # fault: not the reader's layout
    tl.store(cache_ptr + at, tl.load(keys_ptr + tl.program_id(0) * DIM + dims))  # fault


@triton.jit
def read_keys(cache_ptr, slots_ptr, keys_ptr, DIM: tl.constexpr):
    slot, dims = tl.load(slots_ptr + tl.program_id(0)), tl.arange(0, DIM)
    tl.store(keys_ptr + tl.program_id(0) * DIM + dims, tl.load(cache_ptr + tiled(slot, dims, DIM)))  # fault


TOKENS, DIM = 40, 128
keys = torch.randn(TOKENS, DIM, device="cuda", dtype=torch.bfloat16)
cache = torch.zeros(4, 64, DIM, device="cuda", dtype=torch.bfloat16)
slots, back = torch.arange(128, 128 + TOKENS, device="cuda", dtype=torch.int32), torch.empty_like(keys)
write_keys[(TOKENS,)](keys, slots, cache, DIM, num_warps=1)
read_keys[(TOKENS,)](cache, slots, back, DIM, num_warps=1)
torch.testing.assert_close(back, keys)
