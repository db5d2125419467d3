"""Scores are stored in whole chunks, with -inf past the context. The longest context's last chunk leaves its row."""

import sys

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

FIXED = gl.constexpr("--fixed" in sys.argv)


@gluon.jit
def scale_scores(scores_ptr, lengths_ptr, out_ptr, longest, scale, CHUNK: gl.constexpr):
    row, lanes = gl.program_id(0), gl.arange(0, CHUNK, gl.BlockedLayout([1], [64], [1], [0]))
    length = gl.load(lengths_ptr + row)
    for start in range(0, length, CHUNK):
        keys = start + lanes
        scores = gl.load(scores_ptr + row * longest + keys, keys < length, 0.0)
        logits = gl.where(keys < length, scores * scale, float("-inf"))
        if FIXED:
            gl.amd.cdna3.buffer_store(logits, out_ptr, row * longest + keys, keys < longest)
        else:
            gl.amd.cdna3.buffer_store(logits, out_ptr, row * longest + keys)  # fault: no mask


LONGEST = 200
lengths = torch.tensor([70, LONGEST, 130, 9], device="cuda", dtype=torch.int32)
scores = torch.randn(4, LONGEST, device="cuda")
out = torch.full_like(scores, float("-inf"))
scale_scores[(4,)](scores, lengths, out, LONGEST, 0.125, 64, num_warps=1)
past = torch.arange(LONGEST, device="cuda") >= lengths[:, None]
torch.testing.assert_close(out, (scores * 0.125).masked_fill(past, float("-inf")))
