"""A hand-pipelined matmul picks its LDS buffer by the remainder of a negative number, which in Triton is negative."""

import sys

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

FIXED = gl.constexpr("--fixed" in sys.argv)


@gluon.jit
def ring_matmul(a_ptr, b_ptr, c_ptr, K, STAGES: gl.constexpr, T: gl.constexpr):
    SLOTS: gl.constexpr = STAGES - 1
    tile: gl.constexpr = gl.BlockedLayout([1, 8], [8, 8], [4, 1], [1, 0])
    plain: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [1, 0])
    mfma: gl.constexpr = gl.amd.AMDMFMALayout(version=3, instr_shape=[32, 32, 8], transposed=True, warps_per_cta=[2, 2])
    i = gl.arange(0, T, gl.SliceLayout(1, tile))[:, None]
    j = gl.arange(0, T, gl.SliceLayout(0, tile))[None, :]
    ring_a = gl.allocate_shared_memory(gl.float16, [SLOTS, T, T], plain)
    ring_b = gl.allocate_shared_memory(gl.float16, [SLOTS, T, T], plain)
    for first in gl.static_range(SLOTS):
        ring_a.index(first).store(gl.load(a_ptr + i * K + first * T + j))
        ring_b.index(first).store(gl.load(b_ptr + (first * T + i) * T + j))
    acc = gl.zeros([T, T], gl.float32, mfma)
    steps = K // T
    for step in range(SLOTS, steps + SLOTS):
        a_next = gl.load(a_ptr + i * K + step * T + j, step < steps, 0.0)
        b_next = gl.load(b_ptr + (step * T + i) * T + j, step < steps, 0.0)
        slot = step % SLOTS if FIXED else (step - STAGES - 1) % SLOTS  # fault: -1 on the second trip
        a = ring_a.index(slot).load(gl.DotOperandLayout(0, mfma, 4))  # fault
        b = ring_b.index(slot).load(gl.DotOperandLayout(1, mfma, 4))  # fault
        acc = gl.amd.cdna3.mfma(a, b, acc)
        ring_a.index(step % SLOTS).store(a_next)
        ring_b.index(step % SLOTS).store(b_next)
    gl.store(c_ptr + i * T + j, gl.convert_layout(acc, tile))


a = torch.randn(64, 384, device="cuda", dtype=torch.float16)
b = torch.randn(384, 64, device="cuda", dtype=torch.float16)
c = torch.empty(64, 64, device="cuda")
ring_matmul[(1,)](a, b, c, 384, 3, 64, num_warps=4)
torch.testing.assert_close(c, a.float() @ b.float(), atol=1e-2, rtol=1e-2)
