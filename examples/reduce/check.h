// The inputs and the check for each version of `sum`. Its first argument is the number of elements.
#include <hip/hip_runtime.h>

#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <vector>

void sum(const float *x, float *total, size_t count);

int main(int argc, char **argv) {
  size_t count = argc > 1 ? atoll(argv[1]) : 100003;
  std::vector<float> values(count);
  double expected = 0;
  for (size_t i = 0; i < count; i++) expected += values[i] = 1 + i % 7;

  float *x, *total, found;
  hipMalloc(&x, count * sizeof(float));
  hipMalloc(&total, sizeof(float));
  hipMemcpy(x, values.data(), count * sizeof(float), hipMemcpyHostToDevice);
  hipMemset(total, 0, sizeof(float));
  sum(x, total, count);
  hipMemcpy(&found, total, sizeof(float), hipMemcpyDeviceToHost);
  printf("the sum is %.9g, and should be %.9g\n", found, expected);
  return !(std::fabs(found - expected) <= 1e-6 * expected);
}
