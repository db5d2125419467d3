// Stands for torch's headers about the GPU, whose functions a build of torch for the CPU lacks.
#pragma once
#include <c10/util/Exception.h>
#include <hip/hip_runtime_api.h>

extern "C" uint64_t rooflab_ask(const char *question, const void *about);

namespace c10::cuda {

struct CUDAStream {
  hipStream_t handle;
  operator hipStream_t() const { return handle; }
  hipStream_t stream() const { return handle; }
  void synchronize() const { (void)hipStreamSynchronize(handle); }
};
inline CUDAStream getCurrentCUDAStream(int = -1) { return {(hipStream_t)rooflab_ask("current_stream", nullptr)}; }
inline CUDAStream getDefaultCUDAStream(int = -1) { return {nullptr}; }
inline int current_device() { return 0; }
inline int device_count() { return 1; }

// There is one device, so a guard has nothing to do.
struct CUDAGuard {
  template <typename... Any>
  explicit CUDAGuard(const Any &...) {}
};
using OptionalCUDAGuard = CUDAGuard;

inline hipDeviceProp_t *getDeviceProperties(int) {
  static hipDeviceProp_t properties;
  (void)hipGetDeviceProperties(&properties, 0);
  return &properties;
}
inline hipDeviceProp_t *getCurrentDeviceProperties() { return getDeviceProperties(0); }
inline int warp_size() { return getCurrentDeviceProperties()->warpSize; }

}  // namespace c10::cuda

namespace c10::hip {
using namespace c10::cuda;
using HIPStream = CUDAStream;
using HIPGuard = CUDAGuard;
using OptionalHIPGuard = CUDAGuard;
using HIPGuardMasqueradingAsCUDA = CUDAGuard;
using OptionalHIPGuardMasqueradingAsCUDA = CUDAGuard;
inline HIPStream getCurrentHIPStream(int = -1) { return getCurrentCUDAStream(); }
inline HIPStream getCurrentHIPStreamMasqueradingAsCUDA(int = -1) { return getCurrentCUDAStream(); }
}  // namespace c10::hip

namespace at::cuda { using namespace c10::cuda; }
namespace at::hip { using namespace c10::hip; }

#define C10_CUDA_CHECK(call) \
  do { \
    hipError_t status_ = (call); \
    TORCH_CHECK(status_ == hipSuccess, "HIP error: ", hipGetErrorString(status_)); \
  } while (0)
#define C10_CUDA_KERNEL_LAUNCH_CHECK() C10_CUDA_CHECK(hipGetLastError())
#define AT_CUDA_CHECK C10_CUDA_CHECK
#define C10_HIP_CHECK C10_CUDA_CHECK
#define C10_HIP_KERNEL_LAUNCH_CHECK C10_CUDA_KERNEL_LAUNCH_CHECK
