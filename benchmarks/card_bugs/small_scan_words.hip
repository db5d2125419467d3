// A scan counts a value's size in 32-bit words. For 16-bit values that gives 0, so all threads share one slot of LDS.
#include "harness.h"

constexpr int THREADS = 128;

template <class Word>
__global__ void scan(const short* x, short* y) {
  __shared__ Word slots[THREADS];
  constexpr int words = sizeof(short) / sizeof(Word);  // fault
  const auto slot = [&](int thread) { return reinterpret_cast<short*>(slots + words * thread); };
  *slot(threadIdx.x) = x[threadIdx.x];  // fault
  for (int step = 1; step < THREADS; step *= 2) {
    __syncthreads();
    const short earlier = threadIdx.x >= step ? *slot(threadIdx.x - step) : 0;
    __syncthreads();
    *slot(threadIdx.x) += earlier;  // fault
  }
  y[threadIdx.x] = *slot(threadIdx.x);
}

int main(int argc, char** argv) {
  std::vector<short> x(THREADS);
  std::vector<double> expected(THREADS);
  for (int i = 0, sum = 0; i < THREADS; ++i) expected[i] = sum += x[i] = i % 7;
  short* y = allocate<short>(THREADS);
  (is_fixed(argc, argv) ? scan<short> : scan<int>)<<<1, THREADS>>>(upload(x), y);
  return compare(y, expected);
}
