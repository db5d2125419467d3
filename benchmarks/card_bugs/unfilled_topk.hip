// With NaNs among the logits, a top-k kernel fills only some of its slots in LDS, and copies out all of them.
// The next kernel uses them as indices.
#include "harness.h"

constexpr int LENGTH = 128, K = 8;

__global__ void top_k(const float* logits, int* indices, bool fixed) {
  __shared__ int selected[K];  // fault: no first values
  if (fixed && threadIdx.x < K) selected[threadIdx.x] = -1;
  __syncthreads();
  int rank = 0;
  for (int i = 0; i < LENGTH; ++i) rank += logits[i] > logits[threadIdx.x];
  if (rank < K && logits[threadIdx.x] >= -INFINITY) selected[rank] = threadIdx.x;
  __syncthreads();
  if (threadIdx.x < K) indices[threadIdx.x] = selected[threadIdx.x];  // fault
}

__global__ void look_up(const int* indices, const int* table, int* blocks) {
  const int index = indices[threadIdx.x];
  blocks[threadIdx.x] = index < 0 ? -1 : table[index / 16];  // fault
}

int main(int argc, char** argv) {
  std::vector<float> logits(LENGTH, NAN);
  logits[5] = 3, logits[40] = 2, logits[100] = 1;
  int *indices = allocate<int>(K), *blocks = allocate<int>(K);
  top_k<<<1, LENGTH>>>(upload(logits), indices, is_fixed(argc, argv));
  look_up<<<1, K>>>(indices, upload<int>({10, 11, 12, 13, 14, 15, 16, 17}), blocks);
  return compare(blocks, {10, 12, 16, -1, -1, -1, -1, -1});
}
