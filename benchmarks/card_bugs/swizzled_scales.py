"""Block scales are swizzled when the weights are loaded, 32 rows to a row. The launch says that they are not."""

import sys

import torch
import triton
import triton.language as tl

FIXED = tl.constexpr("--fixed" in sys.argv)


@triton.jit
def scaled_matvec(x_ptr, w_ptr, scales_ptr, y_ptr, scales_stride, K: tl.constexpr, SWIZZLED: tl.constexpr):
    rows, inner = tl.program_id(0) * 32 + tl.arange(0, 32)[:, None], tl.arange(0, K)[None, :]
    if SWIZZLED:
        scales = tl.load(scales_ptr + rows // 32 * scales_stride + inner // 32 * 32 + rows % 32)
    else:
        scales = tl.load(scales_ptr + rows * scales_stride + inner // 32)  # fault: the other layout
    w = tl.load(w_ptr + rows * K + inner) * tl.exp2(scales - 127.0)
    tl.store(y_ptr + rows, tl.sum(w * tl.load(x_ptr + inner), 1, keep_dims=True))


N, K = 64, 128
x, w = torch.randn(K, device="cuda"), torch.randint(-6, 7, (N, K), device="cuda", dtype=torch.int8)
scales = torch.randint(122, 128, (N, K // 32), device="cuda", dtype=torch.uint8)
swizzled = scales.view(N // 32, 32, -1).mT.reshape(N // 32, -1)
y = torch.empty(N, device="cuda")
scaled_matvec[(N // 32,)](x, w, swizzled, y, swizzled.stride(0), K, bool(FIXED))
expected = (w * torch.exp2(scales - 127.0).repeat_interleave(32, 1)) @ x
torch.testing.assert_close(y, expected, atol=1e-3, rtol=1e-3)
