// A layer norm has 32 threads a row, and shuffles with no width. In a wave of 64, the second row reads the first's lanes.
#include "harness.h"

__global__ void row_means(const float* x, float* means, int n, bool fixed) {
  const int width = fixed ? 32 : warpSize;  // fault
  float sum = 0;
  for (int i = threadIdx.x; i < n; i += 32) sum += x[threadIdx.y * n + i];
  for (int step = 1; step < 32; step *= 2) sum += __shfl(sum, (threadIdx.x + step) & 31, width);  // fault
  if (threadIdx.x == 0) means[threadIdx.y] = sum / n;
}

int main(int argc, char** argv) {
  const int rows = 4, n = 128;
  const auto x = uniform(rows * n);
  float* means = allocate<float>(rows);
  row_means<<<1, dim3(32, rows)>>>(upload(x), means, n, is_fixed(argc, argv));
  std::vector<double> expected(rows);
  for (int i = 0; i < rows * n; ++i) expected[i / n] += x[i] / n;
  return compare(means, expected, 1e-5);
}
