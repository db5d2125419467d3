// A top-k kernel writes indices that nobody reads. Their buffer has a default of 50 a row, but each row has its own k.
#include <algorithm>

#include "harness.h"

constexpr int VOCABULARY = 128, DEFAULT_K = 50;

__global__ void threshold(const float* probabilities, const int* ks, int* indices, float* thresholds) {
  const float* row = probabilities + blockIdx.x * VOCABULARY;
  int rank = 0;
  for (int i = 0; i < VOCABULARY; ++i) rank += row[i] > row[threadIdx.x];
  if (indices && rank < ks[blockIdx.x]) indices[blockIdx.x * DEFAULT_K + rank] = threadIdx.x;  // fault
  if (rank == ks[blockIdx.x] - 1) thresholds[blockIdx.x] = row[threadIdx.x];
}

int main(int argc, char** argv) {
  const std::vector<int> ks = {20, VOCABULARY};
  auto probabilities = uniform(2 * VOCABULARY, 0, 1);
  int* indices = is_fixed(argc, argv) ? nullptr : allocate<int>(2 * DEFAULT_K);  // fault
  float* thresholds = allocate<float>(2);
  threshold<<<2, VOCABULARY>>>(upload(probabilities), upload(ks), indices, thresholds);
  std::vector<double> expected;
  for (int row = 0; row < 2; ++row) {
    const auto start = probabilities.begin() + row * VOCABULARY;
    std::sort(start, start + VOCABULARY);
    expected.push_back(start[VOCABULARY - ks[row]]);
  }
  return compare(thresholds, expected);
}
