// A layer with one row of input goes to a fast kernel that has no bias, though the layer has one.
#include "harness.h"

template <bool HAS_BIAS>
__global__ void linear(const float* w, const float* x, const float* bias, float* y, int k) {
  float sum = 0;
  for (int i = threadIdx.x; i < k; i += warpSize) sum += w[blockIdx.x * k + i] * x[i];
  for (int step = warpSize / 2; step > 0; step /= 2) sum += __shfl_xor(sum, step);
  if (threadIdx.x == 0) y[blockIdx.x] = HAS_BIAS ? sum + bias[blockIdx.x] : sum;
}

int main(int argc, char** argv) {
  const int n = 16, k = 256;
  const auto w = uniform(n * k), x = uniform(k), bias = uniform(n);
  float* y = allocate<float>(n);
  const bool is_skinny = k % 16 == 0 && (!is_fixed(argc, argv) || bias.empty());  // fault
  if (is_skinny)
    linear<false><<<n, 64>>>(upload(w), upload(x), nullptr, y, k);  // fault
  else
    linear<true><<<n, 64>>>(upload(w), upload(x), upload(bias), y, k);
  std::vector<double> expected(bias.begin(), bias.end());
  for (int i = 0; i < n * k; ++i) expected[i / k] += w[i] * x[i % k];
  return compare(y, expected, 1e-3);
}
