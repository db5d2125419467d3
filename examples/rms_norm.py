"""The tutorial starts from this script, whose kernel has a bug and is slow. Its argument is the number of rows."""

import sys

import torch
import triton
import triton.language as tl


@triton.jit
def rms_norm_kernel(x_ptr, weight_ptr, out_ptr, count, width, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, BLOCK)[None, :]
    inside = (rows < count) & (columns < width)
    x = tl.load(x_ptr + rows * width + columns, mask=inside, other=0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / width + 1e-6)
    weight = tl.load(weight_ptr + columns)
    tl.store(out_ptr + rows * width + columns, x * scale * weight, mask=inside)


def rms_norm(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    rows_each = 1
    (count, width), out = x.shape, torch.empty_like(x)
    grid = (triton.cdiv(count, rows_each),)
    rms_norm_kernel[grid](x, weight, out, count, width, rows_each, triton.next_power_of_2(width))
    return out


if __name__ == "__main__":
    x = torch.randn(int(sys.argv[1]) if sys.argv[1:] else 37, 96, dtype=torch.bfloat16, device="cuda")
    weight = torch.randn(96, dtype=torch.bfloat16, device="cuda")
    torch.testing.assert_close(rms_norm(x, weight), torch.nn.functional.rms_norm(x, (96,), weight, 1e-6))
