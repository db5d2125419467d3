// A matrix-vector product gives each row 32 threads, and sums over a whole wave. A wave of 64 mixes two rows.
#include "harness.h"

__global__ void gemv(const float* w, const float* x, float* y, int k, int team) {
  const int row = (blockIdx.x * blockDim.x + threadIdx.x) / team, member = threadIdx.x % team;
  float sum = 0;
  for (int i = member; i < k; i += team) sum += w[row * k + i] * x[i];
  for (int step = warpSize / 2; step > 0; step /= 2) sum += __shfl_down(sum, step);  // fault
  if (member == 0) y[row] = sum;
}

int main(int argc, char** argv) {
  const int rows = 8, k = 256;
  hipDeviceProp_t device;
  if (hipGetDeviceProperties(&device, 0) != hipSuccess) return 2;
  const int team = is_fixed(argc, argv) ? device.warpSize : 32;  // fault
  const auto w = uniform(rows * k), x = uniform(k);
  float* y = allocate<float>(rows);
  gemv<<<rows * team / 128, 128>>>(upload(w), upload(x), y, k, team);
  std::vector<double> expected(rows);
  for (int i = 0; i < rows * k; ++i) expected[i / k] += w[i] * x[i % k];
  return compare(y, expected, 1e-3);
}
