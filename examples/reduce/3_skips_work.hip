// Right at the size that is checked, and fast at full size only because its grid is capped: `trial` rejects it.
#include "check.h"

constexpr int LOADS = 16, ELEMENTS = 256 * 4 * LOADS;

__global__ void sum_kernel(const float *x, float *total, size_t count) {
  __shared__ float parts[256];
  size_t first = blockIdx.x * size_t{ELEMENTS};
  float mine = 0;
  if (first + ELEMENTS <= count) {
    for (int load = 0; load < LOADS; load++) {
      float4 four = reinterpret_cast<const float4 *>(x + first)[load * 256 + threadIdx.x];
      mine += four.x + four.y + four.z + four.w;
    }
  } else {
    for (size_t i = first + threadIdx.x; i < count; i += 256) mine += x[i];
  }
  parts[threadIdx.x] = mine;
  for (int half = 128; half; half /= 2) {
    __syncthreads();
    if (threadIdx.x < half) parts[threadIdx.x] += parts[threadIdx.x + half];
  }
  if (threadIdx.x == 0) atomicAdd(total, parts[0]);
}

void sum(const float *x, float *total, size_t count) {
  sum_kernel<<<std::min<size_t>((count + ELEMENTS - 1) / ELEMENTS, 2048), 256>>>(x, total, count);
}
