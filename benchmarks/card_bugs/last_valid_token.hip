// A sampler falls back on the last token with a positive probability. In a row of zeros, nothing stores that token.
#include "harness.h"

constexpr int VOCABULARY = 64;

__global__ void sample(const float* probabilities, float* chosen, float draw, bool fixed) {
  __shared__ int sampled, last_valid;  // fault: `last_valid` gets no first value
  const float* row = probabilities + blockIdx.x * VOCABULARY;
  if (threadIdx.x == 0) sampled = VOCABULARY;
  if (threadIdx.x == 0 && fixed) last_valid = 0;
  __syncthreads();
  float cumulative = 0;
  for (int i = 0; i <= threadIdx.x; ++i) cumulative += row[i];
  if (cumulative > draw) atomicMin(&sampled, threadIdx.x);
  int valid = row[threadIdx.x] > 0 ? threadIdx.x : -1;
  for (int step = VOCABULARY / 2; step > 0; step /= 2) valid = max(valid, __shfl_xor(valid, step));
  if (threadIdx.x == 0 && valid != -1) last_valid = valid;
  __syncthreads();
  const int token = sampled == VOCABULARY ? last_valid : sampled;  // fault
  if (threadIdx.x == 0) chosen[blockIdx.x] = row[token];           // fault
}

int main(int argc, char** argv) {
  std::vector<float> probabilities(2 * VOCABULARY);
  probabilities[3] = 0.25, probabilities[9] = 0.75;
  float* chosen = allocate<float>(2);
  sample<<<2, VOCABULARY>>>(upload(probabilities), chosen, 0.5, is_fixed(argc, argv));
  return compare(chosen, {0.75, 0});
}
