// A layer norm's backward pass rounds each row's mean and scale to the type of its inputs.
#include "harness.h"

__global__ void weight_gradient(const float* x, const float* dy, const float* means, const float* scales, float* dgamma,
                                int m, bool fixed) {
  float sum = 0;
  for (int row = 0; row < m; ++row) {
    const float mean = fixed ? means[row] : as_bf16(means[row]);     // fault
    const float scale = fixed ? scales[row] : as_bf16(scales[row]);  // fault
    sum += dy[row * blockDim.x + threadIdx.x] * (x[row * blockDim.x + threadIdx.x] - mean) * scale;
  }
  dgamma[threadIdx.x] = sum;
}

int main(int argc, char** argv) {
  const int m = 64, n = 64;
  auto x = uniform(m * n, 2, 4), dy = uniform(m * n);
  std::vector<float> means(m), variances(m), scales(m);
  for (int i = 0; i < m * n; ++i) means[i / n] += (x[i] = as_bf16(x[i])) / n;
  for (int i = 0; i < m * n; ++i) variances[i / n] += std::pow(x[i] - means[i / n], 2) / n;
  for (int row = 0; row < m; ++row) scales[row] = 1 / std::sqrt(variances[row]);
  float* dgamma = allocate<float>(n);
  weight_gradient<<<1, n>>>(upload(x), upload(dy), upload(means), upload(scales), dgamma, m, is_fixed(argc, argv));
  std::vector<double> expected(n);
  for (int i = 0; i < m * n; ++i) expected[i % n] += dy[i] * (x[i] - means[i / n]) * scales[i / n];
  return compare(dgamma, expected, 1e-3);
}
