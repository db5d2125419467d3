// The last stage of a matrix-vector product adds the sums of at most 16 waves. With waves of 32, this row needs 24.
#include "harness.h"

__global__ void row_dot(const float* w, const float* x, float* y, int k, bool fixed) {
  __shared__ float of_wave[32];
  const int lane = threadIdx.x % warpSize, waves = blockDim.x / warpSize;
  float sum = 0;
  for (int i = threadIdx.x * 8; i < threadIdx.x * 8 + 8; ++i) sum += w[blockIdx.x * k + i] * x[i];
  for (int step = warpSize / 2; step > 0; step /= 2) sum += __shfl_xor(sum, step);
  if (lane == 0) of_wave[threadIdx.x / warpSize] = sum;
  __syncthreads();
  const int group = fixed ? 32 : 16;  // fault
  if (threadIdx.x < group) {
    sum = lane < waves ? of_wave[lane] : 0;  // fault: the other waves' sums are never read
    for (int step = group / 2; step > 0; step /= 2) sum += __shfl_xor(sum, step);
    if (lane == 0) y[blockIdx.x] = sum;
  }
}

int main(int argc, char** argv) {
  const int rows = 4, k = 6144;
  const auto w = uniform(rows * k), x = uniform(k);
  float* y = allocate<float>(rows);
  row_dot<<<rows, k / 8>>>(upload(w), upload(x), y, k, is_fixed(argc, argv));
  std::vector<double> expected(rows);
  for (int i = 0; i < rows * k; ++i) expected[i / k] += w[i] * x[i % k];
  return compare(y, expected, 1e-2);
}
