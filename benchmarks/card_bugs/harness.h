// The host code that the HIP reproducers share.
#pragma once
#include <hip/hip_runtime.h>

#include <cmath>
#include <cstdio>
#include <cstring>
#include <random>
#include <vector>

inline bool is_fixed(int argc, char** argv) { return argc > 1 && !std::strcmp(argv[1], "--fixed"); }

inline std::vector<float> uniform(size_t count, float low = -1, float high = 1) {
  static std::mt19937 generator(0);
  std::vector<float> values(count);
  for (float& each : values) each = std::uniform_real_distribution<float>(low, high)(generator);
  return values;
}

// Rounds to the nearest bf16.
__host__ __device__ inline float as_bf16(float value) {
  const unsigned bits = __builtin_bit_cast(unsigned, value);
  return __builtin_bit_cast(float, (bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000);
}

template <class T>
T* allocate(size_t count) {
  T* pointer = nullptr;
  if (hipMalloc(&pointer, count * sizeof(T)) != hipSuccess) std::exit(2);
  return pointer;
}

// The allocation has `spare` more elements, which are not written.
template <class T>
T* upload(const std::vector<T>& values, size_t spare = 0) {
  T* pointer = allocate<T>(values.size() + spare);
  if (hipMemcpy(pointer, values.data(), values.size() * sizeof(T), hipMemcpyHostToDevice) != hipSuccess) std::exit(2);
  return pointer;
}

// The exit status: 0 if the device's results are within `tolerance` of the expected ones.
template <class T>
int compare(const T* results, const std::vector<double>& expected, double tolerance = 0) {
  std::vector<T> found(expected.size());
  if (hipMemcpy(found.data(), results, found.size() * sizeof(T), hipMemcpyDeviceToHost) != hipSuccess) return 2;
  size_t wrong = 0;
  for (size_t i = 0; i < found.size(); ++i) wrong += !(std::abs(double(found[i]) - expected[i]) <= tolerance);
  std::printf("%zu of %zu results are wrong\n", wrong, found.size());
  return wrong != 0;
}
