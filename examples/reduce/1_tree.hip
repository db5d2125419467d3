// The textbook sum: a thread loads one element, and each block adds them up as a tree in LDS.
#include "check.h"

__global__ void sum_kernel(const float *x, float *total, size_t count) {
  __shared__ float parts[256];
  size_t i = blockIdx.x * size_t{256} + threadIdx.x;
  parts[threadIdx.x] = i < count ? x[i] : 0;
  for (int half = 128; half; half /= 2) {
    __syncthreads();
    if (threadIdx.x < half) parts[threadIdx.x] += parts[threadIdx.x + half];
  }
  if (threadIdx.x == 0) atomicAdd(total, parts[0]);
}

void sum(const float *x, float *total, size_t count) { sum_kernel<<<(count + 255) / 256, 256>>>(x, total, count); }
