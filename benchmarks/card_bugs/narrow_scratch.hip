// The buffer for a gradient's partial sums is as wide as the last axis of the normalised shape, and not the whole shape.
#include "harness.h"

__global__ void partial_sums(const float* dy, float* partial, int rows, int n) {
  float sum = 0;
  for (int row = blockIdx.x * rows; row < (blockIdx.x + 1) * rows; ++row) sum += dy[row * n + threadIdx.x];
  partial[blockIdx.x * n + threadIdx.x] = sum;  // fault
}

__global__ void total(const float* partial, float* dbeta, int parts, int n) {
  float sum = 0;
  for (int part = 0; part < parts; ++part) sum += partial[part * n + threadIdx.x];
  dbeta[threadIdx.x] = sum;
}

int main(int argc, char** argv) {
  const int parts = 4, rows = 8, shape[] = {8, 16}, n = shape[0] * shape[1];
  const auto dy = uniform(parts * rows * n);
  float* partial = allocate<float>(parts * (is_fixed(argc, argv) ? n : shape[1]));  // fault
  float* dbeta = allocate<float>(n);
  partial_sums<<<parts, n>>>(upload(dy), partial, rows, n);
  total<<<1, n>>>(partial, dbeta, parts, n);
  std::vector<double> expected(n);
  for (int i = 0; i < parts * rows * n; ++i) expected[i % n] += dy[i];
  return compare(dbeta, expected, 1e-4);
}
