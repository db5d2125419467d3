// An RMS norm rounds a row's length up to four bytes. With an odd number of halves it takes in the next row's first.
#include "harness.h"

__global__ void rms_norm(const _Float16* x, _Float16* y, int n, bool fixed) {
  const int end = fixed ? n : (n + 1) / 2 * 2;  // fault
  float squares = 0;
  for (int i = threadIdx.x; i < end; i += warpSize) {
    const float value = x[blockIdx.x * n + i];  // fault
    squares += value * value;
  }
  for (int step = warpSize / 2; step > 0; step /= 2) squares += __shfl_xor(squares, step);
  for (int i = threadIdx.x; i < end; i += warpSize)
    y[blockIdx.x * n + i] = x[blockIdx.x * n + i] * rsqrtf(squares / n);  // fault
}

int main(int argc, char** argv) {
  const int rows = 7, n = 769;
  const auto values = uniform(rows * n);
  const std::vector<_Float16> x(values.begin(), values.end());
  _Float16* y = allocate<_Float16>(rows * n);
  rms_norm<<<rows, 64>>>(upload(x), y, n, is_fixed(argc, argv));
  std::vector<double> squares(rows), expected(rows * n);
  for (int i = 0; i < rows * n; ++i) squares[i / n] += std::pow(double(x[i]), 2);
  for (int i = 0; i < rows * n; ++i) expected[i] = double(x[i]) / std::sqrt(squares[i / n] / n);
  return compare(y, expected, 4e-3);
}
