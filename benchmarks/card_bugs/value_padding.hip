// Paged attention gives the tokens past the sequence's end a weight of zero, but still multiplies their slots of V.
// Nothing has written those, and zero times NaN is NaN.
#include "harness.h"

constexpr int PAGE = 16, DIM = 64;

__global__ void attend(const float* scores, const float* v, float* out, int length, bool fixed) {
  float sum = 0, total = 0;
  for (int token = 0; token < (length + PAGE - 1) / PAGE * PAGE; ++token) {
    const float weight = token < length ? expf(scores[token]) : 0;
    float value = v[token * DIM + threadIdx.x];  // fault: the last page's spare slots
    if (fixed && token >= length) value = 0;
    sum += weight * value;  // fault
    total += weight;
  }
  out[threadIdx.x] = sum / total;
}

int main(int argc, char** argv) {
  const int length = 21;
  const auto scores = uniform(length), v = uniform(length * DIM);
  float* out = allocate<float>(DIM);
  attend<<<1, DIM>>>(upload(scores), upload(v, (2 * PAGE - length) * DIM), out, length, is_fixed(argc, argv));
  std::vector<double> expected(DIM);
  double total = 0;
  for (float score : scores) total += std::exp(score);
  for (int i = 0; i < length * DIM; ++i) expected[i % DIM] += std::exp(scores[i / DIM]) / total * v[i];
  return compare(out, expected, 1e-4);
}
