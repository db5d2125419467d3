// The HIP kernels of the set hello-hip in data/timings.csv, written to do what their source's kernels do.
// Each block has 256 threads, except in the matmuls.
#include <hip/hip_runtime.h>

#define KERNEL extern "C" __global__ void

__device__ size_t thread_number() { return size_t(blockIdx.x) * blockDim.x + threadIdx.x; }

// Joins one value from each thread of the block, by halving in LDS.
template <typename Join>
__device__ float joined(float mine, Join join) {
  extern __shared__ float slots[];
  slots[threadIdx.x] = mine;
  __syncthreads();
  for (unsigned half = blockDim.x / 2; half; half /= 2) {
    if (threadIdx.x < half) slots[threadIdx.x] = join(slots[threadIdx.x], slots[threadIdx.x + half]);
    __syncthreads();
  }
  return slots[0];
}

__device__ float block_sum(float mine) { return joined(mine, [](float a, float b) { return a + b; }); }
__device__ float block_max(float mine) { return joined(mine, [](float a, float b) { return fmaxf(a, b); }); }

KERNEL atomic_each(const float* x, float* total, size_t n) {
  if (size_t at = thread_number(); at < n) atomicAdd(total, x[at]);
}

KERNEL atomic_block(const float* x, float* total, size_t n) {
  size_t at = thread_number();
  float sum = block_sum(at < n ? x[at] : 0);
  if (threadIdx.x == 0) atomicAdd(total, sum);
}

// One block of this also adds up the parts.
KERNEL part_sums(const float* x, float* parts, size_t n) {
  float mine = 0;
  for (size_t at = thread_number(); at < n; at += size_t(gridDim.x) * blockDim.x) mine += x[at];
  float sum = block_sum(mine);
  if (threadIdx.x == 0) parts[blockIdx.x] = sum;
}

KERNEL thread_max(const float* __restrict__ x, float* __restrict__ tops, size_t cols) {
  size_t row = thread_number();
  float top = -INFINITY;
  for (size_t col = 0; col < cols; col++) top = fmaxf(top, x[row * cols + col]);
  tops[row] = top;
}

KERNEL thread_powers(const float* __restrict__ x, const float* __restrict__ tops, float* __restrict__ powers,
                     float* __restrict__ sums, size_t cols) {
  size_t row = thread_number();
  float sum = 0;
  for (size_t col = 0; col < cols; col++) {
    float power = expf(x[row * cols + col] - tops[row]);
    powers[row * cols + col] = power;
    sum += power;
  }
  sums[row] = sum;
}

KERNEL divide_each(const float* __restrict__ powers, const float* __restrict__ sums, float* __restrict__ out,
                   size_t cols) {
  size_t at = thread_number();
  out[at] = powers[at] / sums[at / cols];
}

KERNEL row_max(const float* __restrict__ x, float* __restrict__ tops, size_t cols) {
  float top = -INFINITY;
  for (size_t col = threadIdx.x; col < cols; col += blockDim.x) top = fmaxf(top, x[blockIdx.x * cols + col]);
  top = block_max(top);
  if (threadIdx.x == 0) tops[blockIdx.x] = top;
}

KERNEL row_powers(const float* __restrict__ x, const float* __restrict__ tops, float* __restrict__ powers,
                  float* __restrict__ sums, size_t cols) {
  float sum = 0, top = tops[blockIdx.x];
  for (size_t col = threadIdx.x; col < cols; col += blockDim.x) {
    float power = expf(x[blockIdx.x * cols + col] - top);
    powers[blockIdx.x * cols + col] = power;
    sum += power;
  }
  sum = block_sum(sum);
  if (threadIdx.x == 0) sums[blockIdx.x] = sum;
}

KERNEL divide_row(const float* __restrict__ powers, const float* __restrict__ sums, float* __restrict__ out,
                  size_t cols) {
  for (size_t col = threadIdx.x; col < cols; col += blockDim.x)
    out[blockIdx.x * cols + col] = powers[blockIdx.x * cols + col] / sums[blockIdx.x];
}

KERNEL row_softmax(const float* __restrict__ x, float* __restrict__ out, size_t cols) {
  const float* row = x + blockIdx.x * cols;
  float top = -INFINITY, sum = 0;
  for (size_t col = threadIdx.x; col < cols; col += blockDim.x) top = fmaxf(top, row[col]);
  top = block_max(top);
  __syncthreads();
  for (size_t col = threadIdx.x; col < cols; col += blockDim.x) sum += expf(row[col] - top);
  sum = block_sum(sum);
  for (size_t col = threadIdx.x; col < cols; col += blockDim.x)
    out[blockIdx.x * cols + col] = expf(row[col] - top) / sum;
}

KERNEL dot_each(const float* __restrict__ a, const float* __restrict__ b, float* __restrict__ c, size_t M, size_t N,
                size_t K) {
  size_t m = blockIdx.y * blockDim.y + threadIdx.y, n = blockIdx.x * blockDim.x + threadIdx.x;
  if (m >= M || n >= N) return;
  float sum = 0;
  for (size_t k = 0; k < K; k++) sum += a[m * K + k] * b[k * N + n];
  c[m * N + n] = sum;
}

template <int SIDE>
__device__ void tiled(const float* a, const float* b, float* c, size_t M, size_t N, size_t K) {
  __shared__ float left[SIDE][SIDE], right[SIDE][SIDE];
  unsigned x = threadIdx.x, y = threadIdx.y;
  size_t m = blockIdx.y * SIDE + y, n = blockIdx.x * SIDE + x;
  float sum = 0;
  for (size_t first = 0; first < K; first += SIDE) {
    left[y][x] = m < M && first + x < K ? a[m * K + first + x] : 0;
    right[y][x] = first + y < K && n < N ? b[(first + y) * N + n] : 0;
    __syncthreads();
    for (int k = 0; k < SIDE; k++) sum += left[y][k] * right[k][x];
    __syncthreads();
  }
  if (m < M && n < N) c[m * N + n] = sum;
}

KERNEL tiled_8(const float* a, const float* b, float* c, size_t M, size_t N, size_t K) { tiled<8>(a, b, c, M, N, K); }
KERNEL tiled_16(const float* a, const float* b, float* c, size_t M, size_t N, size_t K) { tiled<16>(a, b, c, M, N, K); }
KERNEL tiled_32(const float* a, const float* b, float* c, size_t M, size_t N, size_t K) { tiled<32>(a, b, c, M, N, K); }
