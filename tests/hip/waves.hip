// Kernels whose threads work together. The first argument chooses one, and with a second it has a fault.
#include <hip/hip_runtime.h>

#include <map>
#include <string>

constexpr int N = 256;
#define KERNEL(name) template <bool wrong> __global__ void name(int* out, int n)
#define T int(threadIdx.x)

// Each kernel leaves `n` in out[0].

KERNEL(barrier_in_some_waves) {
  if (!wrong && T >= 128) return;
  if (T < 128) __syncthreads();
  out[T] = n;
}

KERNEL(barrier_in_some_lanes) {
  __shared__ int seen[N];
  seen[T] = n;
  if (!wrong && T % 2) {
    out[T] = 0;
    return;
  }
  if (T % 2 == 0) __syncthreads();
  out[T] = seen[T];
}

KERNEL(barrier_in_a_loop) {
  for (int i = wrong ? T : 0; i < n; i += N) {
    out[N + T] = i;
    __syncthreads();
  }
  out[T] = n;
}

KERNEL(barrier_on_each_side) {
  __shared__ int value;
  if (T / (wrong ? 16 : warpSize) == 0) {
    value = n;
    __syncthreads();
    out[N + T] = 0;
  } else {
    out[N + T] = 1;
    __syncthreads();
    out[N + T] = value;
  }
  out[T] = n;
}

KERNEL(shuffle) {
  if (T >= 20) return;
  int sum = T ? 0 : n;
  for (int distance = 16; distance; distance /= 2) {
    int other = __shfl_down(sum, distance);
    sum += wrong || T + distance < 20 ? other : 0;
  }
  if (!T) out[0] = sum;
}

KERNEL(lock) {
  __shared__ int taken, total;
  if (!T) taken = 0, total = out[1] = n - N / warpSize;
  __syncthreads();
  if (T % warpSize == 0) {
    while (atomicCAS(&taken, 0, 1)) {}
    __threadfence_block();
    if (wrong) atomicExch(&taken, 0), __threadfence_block();
    total++, out[1]++;
    __threadfence_block();
    if (!wrong) __hip_atomic_store(&taken, 0, __ATOMIC_RELEASE, __HIP_MEMORY_SCOPE_WORKGROUP);
  }
  __syncthreads();
  if (!T) out[0] = total + out[1] - n;
}

KERNEL(flag) {
  __shared__ int ready, value;
  if (!T) ready = value = 0;
  __syncthreads();
  if (T == N - 1) {
    if (!wrong) value = n;
    __hip_atomic_store(&ready, 1, __ATOMIC_RELEASE, __HIP_MEMORY_SCOPE_WORKGROUP);
    if (wrong) __threadfence_block(), value = n;
  }
  if (!T) {
    while (!__hip_atomic_load(&ready, __ATOMIC_ACQUIRE, __HIP_MEMORY_SCOPE_WORKGROUP)) {}
    out[0] = value;
  }
}

KERNEL(ticket) {
  __shared__ int arrived, parts[8];
  int waves = N / warpSize, sum = 0;
  if (!T) arrived = 0;
  __syncthreads();
  if (T % warpSize) return;
  parts[T / warpSize] = T ? 0 : n;
  if (__hip_atomic_fetch_add(&arrived, 1, __ATOMIC_ACQ_REL, __HIP_MEMORY_SCOPE_WORKGROUP) != waves - 1 - wrong) return;
  for (int wave = 0; wave < waves; wave++) sum += parts[wave];
  out[0] = sum;
}

KERNEL(first_ticket) {
  __shared__ int arrived;
  if (!T) arrived = 0;
  if (!wrong) __syncthreads();
  if (T % warpSize == 0 && atomicAdd(&arrived, 1) == 0) out[0] = n;
}

// Without fences this is wrong only where a block spans two CUs.
KERNEL(flag_for_global_memory) {
  __shared__ int ready;
  if (!T) ready = 0;
  __syncthreads();
  if (T == N - 1) {
    out[1] = n;
    __hip_atomic_store(&ready, 1, wrong ? __ATOMIC_RELAXED : __ATOMIC_RELEASE, __HIP_MEMORY_SCOPE_WORKGROUP);
  }
  if (T < 2) {
    while (!__hip_atomic_load(&ready, __ATOMIC_ACQUIRE, __HIP_MEMORY_SCOPE_WORKGROUP)) {}
    out[2 * T] = out[1];
  }
}

// Every thread has a fence, and one signals for its block. It is launched with two blocks.
KERNEL(last_block) {
  static __device__ int arrived;
  if (T == N - 1) out[1 + blockIdx.x] = n / 2;
  if (!wrong) __threadfence();
  __syncthreads();
  if (T || atomicAdd(&arrived, 1) != 1) return;
  __threadfence();
  out[0] = out[1] + out[2];
}

// Waves store to the same addresses with different instructions, as where a tile's last row is clamped.
KERNEL(clamped_rows) {
  __shared__ int rows[2 * N];
  for (int i = T; i < 2 * N; i += N) {
    int row = min(i, n);
    rows[row] = wrong && i > n + 64 ? 0 : row;
    __threadfence_block();
  }
  __syncthreads();
  if (!T) out[0] = rows[n];
}

KERNEL(register_array) {
  typedef int Row __attribute__((ext_vector_type(32)));
  Row row;
  for (int i = 0; i < 32; i++) row[i] = i + T;
  for (int i = 0; i < n; i++) row[i % 32]++;
  int sum = 0;
  for (int i = 0; i < n - 268; i++) sum += row[i] - i;
  out[T] = sum;
}

int main(int count, char** arguments) {
#define CASE(name) {#name, count > 2 ? name<true> : name<false>}
  std::map<std::string, void (*)(int*, int)> kernels{
      CASE(barrier_in_some_waves), CASE(barrier_in_some_lanes), CASE(barrier_in_a_loop), CASE(barrier_on_each_side),
      CASE(shuffle), CASE(lock), CASE(flag), CASE(ticket), CASE(clamped_rows), CASE(register_array),
      CASE(first_ticket), CASE(flag_for_global_memory), CASE(last_block)};
  int *out, result = 0;
  hipMalloc(&out, 2 * N * sizeof(int));
  kernels.at(arguments[1])<<<arguments[1] == std::string("last_block") ? 2 : 1, N>>>(out, 300);
  hipMemcpy(&result, out, sizeof result, hipMemcpyDeviceToHost);
  return result != 300;
}
