"""Sums that are kept in 16 bits or fewer are found in machine code, with their lengths."""

import pytest
import torch
import triton
import triton.language as tl

import rooflab

LENGTH = 300
COUNTERS = """
#include <hip/hip_runtime.h>
template <typename T> __global__ void count(const int *x, int *y) {
  __shared__ T bins[64 * 16];
  for (int bin = 0; bin < 16; bin++) bins[threadIdx.x * 16 + bin] = 0;
  for (int i = 0; i < 300; i++) bins[threadIdx.x * 16 + (x[i * 64 + threadIdx.x] & 15)]++;
  for (int bin = 0; bin < 16; bin++) y[threadIdx.x * 16 + bin] = bins[threadIdx.x * 16 + bin];
}
int main() {
  int *x, *y;
  hipMalloc(&x, 4 * 64 * 300), hipMalloc(&y, 4096), hipMemset(x, 0, 4 * 64 * 300);
  count<unsigned char><<<1, 64>>>(x, y);
  count<unsigned><<<1, 64>>>(x, y);
}
"""


@triton.jit
def sums(x_ptr, y_ptr, z_ptr, n):
    at = tl.arange(0, 512)
    dtype: tl.constexpr = y_ptr.dtype.element_ty
    total = tl.zeros((512,), dtype)
    for start in range(0, n, 512):
        x = tl.load(x_ptr + start + at).to(dtype)
        total += x
        tl.atomic_add(z_ptr + at, x, sem="relaxed")
        tl.store(x_ptr + start + at, 3 * x + 1)
    tl.store(y_ptr + at, total)


def launch(dtype):
    x, y, z = torch.empty(512 * LENGTH, device="cuda"), *(torch.empty(512, device="cuda", dtype=dtype) for _ in "yz")
    sums[(1,)](x, y, z, len(x))


@pytest.mark.parametrize("gpu", ["mi300x", pytest.param("rx7900xtx", marks=pytest.mark.wide)])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
def test_in_registers_and_by_atomics(gpu, dtype):
    [found] = rooflab.inspect(launch, dtype, gpu=gpu).compiled
    steps = {found.machine_code.source(place)[:8]: count for place, count in found.narrow_sums.items()}
    assert steps.keys() == (set() if dtype == torch.float32 else {"total +=", "tl.atomi"})
    assert all(LENGTH <= count <= 4 * LENGTH for count in steps.values())


@pytest.mark.wide
def test_counters_in_lds(tmp_path, hip_compiler):
    (tmp_path / "count.hip").write_text(COUNTERS, "utf-8")
    narrow, wide = rooflab.inspect(tmp_path / "count.hip", gpu="mi300x").compiled
    assert {place.line: steps for place, steps in narrow.narrow_sums.items()} == {6: LENGTH} and not wide.narrow_sums
