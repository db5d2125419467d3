// A norm's backward pass launches blocks that are 64 threads wide, and takes each row of threads for one wave.
// With waves of 32, half of the columns are never stored.
#include "harness.h"

constexpr int ROWS = 8;

__global__ void column_sums(const float* dy, float* dbeta, int m, int n) {
  __shared__ float partial[ROWS][64];
  float sum = 0;
  for (int row = threadIdx.y; row < m; row += ROWS) sum += dy[row * n + blockIdx.x * blockDim.x + threadIdx.x];
  partial[threadIdx.y][threadIdx.x] = sum;
  __syncthreads();
  const int thread = threadIdx.y * blockDim.x + threadIdx.x, wave = thread / warpSize, lane = thread % warpSize;
  const int waves = blockDim.x * ROWS / warpSize;
  for (int column = wave; column < blockDim.x; column += waves) {
    sum = lane < ROWS ? partial[lane][column] : 0;
    for (int step = ROWS / 2; step > 0; step /= 2) sum += __shfl_xor(sum, step);
    if (threadIdx.x == 0) dbeta[blockIdx.x * blockDim.x + column] = sum;  // fault: not every wave has such a thread
  }
}

int main(int argc, char** argv) {
  const int m = 32, n = 128;
  hipDeviceProp_t device;
  if (hipGetDeviceProperties(&device, 0) != hipSuccess) return 2;
  const int width = is_fixed(argc, argv) ? device.warpSize : 64;  // fault
  const auto dy = uniform(m * n);
  float* dbeta = allocate<float>(n);
  column_sums<<<n / width, dim3(width, ROWS)>>>(upload(dy), dbeta, m, n);
  std::vector<double> expected(n);
  for (int i = 0; i < m * n; ++i) expected[i % n] += dy[i];
  return compare(dbeta, expected, 1e-4);
}
