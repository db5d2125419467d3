// A fused addition and RMS norm rounds the sum to bf16, and widens it again for the norm.
#include "harness.h"

constexpr int N = 64;

__global__ void add_norm(const float* x, const float* residual, float* y, bool fixed) {
  const int at = blockIdx.x * N + threadIdx.x;
  const float sum = fixed ? x[at] + residual[at] : as_bf16(x[at] + residual[at]);  // fault
  float squares = sum * sum;
  for (int step = N / 2; step > 0; step /= 2) squares += __shfl_xor(squares, step);
  y[at] = sum * rsqrtf(squares / N);
}

int main(int argc, char** argv) {
  const int rows = 4;
  const auto x = uniform(rows * N), residual = uniform(rows * N);
  float* y = allocate<float>(rows * N);
  add_norm<<<rows, N>>>(upload(x), upload(residual), y, is_fixed(argc, argv));
  std::vector<double> squares(rows), expected(rows * N);
  for (int i = 0; i < rows * N; ++i) squares[i / N] += std::pow(x[i] + residual[i], 2);
  for (int i = 0; i < rows * N; ++i) expected[i] = (x[i] + residual[i]) / std::sqrt(squares[i / N] / N);
  return compare(y, expected, 1e-4);
}
