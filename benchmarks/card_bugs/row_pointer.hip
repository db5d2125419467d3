// A sparse product reads where a row starts and ends before it tests that the row exists.
#include "harness.h"

constexpr int THREADS = 64, TEAM = 8;

__global__ void row_sums(const int* starts, const float* values, float* y, int rows, bool fixed) {
  __shared__ float partial[THREADS];
  const int row = threadIdx.x / TEAM, member = threadIdx.x % TEAM;
  int first = 0, end = 0;
  if (!fixed || row < rows) first = starts[row], end = starts[row + 1];  // fault
  __syncthreads();
  float sum = 0;
  if (row < rows)
    for (int i = first + member; i < end; i += TEAM) sum += values[i];
  partial[threadIdx.x] = sum;
  __syncthreads();
  if (row < rows && member == 0) {
    for (int i = 1; i < TEAM; ++i) sum += partial[threadIdx.x + i];
    y[row] = sum;
  }
}

int main(int argc, char** argv) {
  const std::vector<int> starts = {0, 10, 13, 30, 31, 50, 64, 70};
  const int rows = starts.size() - 1;
  const auto values = uniform(starts.back());
  float* y = allocate<float>(rows);
  row_sums<<<1, THREADS>>>(upload(starts), upload(values), y, rows, is_fixed(argc, argv));
  std::vector<double> expected(rows);
  for (int row = 0; row < rows; ++row)
    for (int i = starts[row]; i < starts[row + 1]; ++i) expected[row] += values[i];
  return compare(y, expected, 1e-4);
}
