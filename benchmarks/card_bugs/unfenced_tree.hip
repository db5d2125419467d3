// The lanes of a wave exchange partial results through LDS with no fence, so the compiler may reorder or drop the accesses.
#include <algorithm>

#include "harness.h"

template <bool FIXED>
__global__ void least(const float* x, float* out, int width) {
  __shared__ float partial[64];
  float* mine = partial + threadIdx.x;
  *mine = x[threadIdx.x];
  __syncthreads();
  for (int step = 1; step < width; step *= 2) {
    if (threadIdx.x + step < width) *mine = fminf(*mine, mine[step]);  // fault
    if (FIXED) __builtin_amdgcn_fence(__ATOMIC_ACQ_REL, "wavefront"), __builtin_amdgcn_wave_barrier();
  }
  if (threadIdx.x == 0) *out = *mine;
}

int main(int argc, char** argv) {
  const auto x = uniform(64);
  float* out = allocate<float>(1);
  (is_fixed(argc, argv) ? least<true> : least<false>)<<<1, 64>>>(upload(x), out, 64);
  return compare(out, {*std::min_element(x.begin(), x.end())});
}
