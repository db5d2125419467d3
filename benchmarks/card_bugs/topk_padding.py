"""A router pads its logits with -inf, and breaks ties towards the higher column.

A row of -inf, as for a padded token, then picks experts that do not exist, and the next kernel looks them up.
"""

import sys

import torch
import triton
import triton.language as tl

FIXED = tl.constexpr("--fixed" in sys.argv)


@triton.jit
def route(logits_ptr, chosen_ptr, EXPERTS: tl.constexpr, WIDTH: tl.constexpr, TOP: tl.constexpr):
    token, cols = tl.program_id(0), tl.arange(0, WIDTH)
    logits = tl.load(logits_ptr + token * EXPERTS + cols, cols < EXPERTS, float("-inf"))  # fault: padding can win
    bits = logits.to(tl.uint16, bitcast=True).to(tl.int64)
    keys = tl.where(bits >= 0x8000, 0xFFFF - bits, bits + 0x8000) * 65536 + cols
    if FIXED:
        keys = tl.where(cols < EXPERTS, keys, 0)
    for rank in tl.static_range(TOP):
        best = tl.max(keys)
        tl.store(chosen_ptr + token * TOP + rank, best % 65536)
        keys = tl.where(keys == best, 0, keys)


@triton.jit
def segment_starts(chosen_ptr, starts_ptr, out_ptr, COUNT: tl.constexpr):
    at = tl.arange(0, COUNT)
    tl.store(out_ptr + at, tl.load(starts_ptr + tl.load(chosen_ptr + at)))  # fault


TOKENS, REAL, EXPERTS, TOP = 8, 6, 24, 2
logits = torch.randn(TOKENS, EXPERTS, device="cuda", dtype=torch.float16)
logits[REAL:] = float("-inf")
chosen = torch.empty(TOKENS, TOP, device="cuda", dtype=torch.int32)
starts, out = torch.arange(EXPERTS, device="cuda", dtype=torch.int32) * 16, torch.empty_like(chosen)
route[(TOKENS,)](logits, chosen, EXPERTS, 32, TOP, num_warps=1)
segment_starts[(1,)](chosen, starts, out, TOKENS * TOP, num_warps=1)
torch.testing.assert_close(out[:REAL], starts[logits[:REAL].topk(TOP).indices])
