// Each scenario is a function that returns the program's exit status. `wrong` is whether a second argument was given.
#include <hip/hip_runtime.h>
#include <unistd.h>

#include <atomic>
#include <cassert>
#include <cstdio>
#include <functional>
#include <map>
#include <string>
#include <thread>
#include <vector>

#define EXPECT(condition) if (!(condition)) return std::printf("line %d: %s\n", __LINE__, #condition), 1
#define OK(call) EXPECT((call) == hipSuccess)

constexpr int N = 256, BYTES = N * sizeof(int);
static bool wrong;

__global__ void fill(int* out, int value) { out[blockIdx.x * blockDim.x + threadIdx.x] = value + threadIdx.x; }
__global__ void twice(const int* in, int* out) { out[threadIdx.x] = 2 * in[threadIdx.x]; }
__global__ __launch_bounds__(64) void bounded(int* out) { out[threadIdx.x] = 0; }

static int* allocated() {
  int* pointer;
  hipMalloc(&pointer, BYTES);
  return pointer;
}

static int last(const int* device) {
  int value = 0;
  hipMemcpy(&value, device + N - 1, sizeof value, hipMemcpyDeviceToHost);
  return value;
}

int overrun() {
  int* out = allocated();
  fill<<<wrong ? 2 : 1, N>>>(out, 1);
  return last(out) != N;
}

int properties() {
  hipDeviceProp_t all;
  int lanes, units, blocks;
  OK(hipGetDeviceProperties(&all, 0));
  OK(hipDeviceGetAttribute(&lanes, hipDeviceAttributeWarpSize, 0));
  OK(hipDeviceGetAttribute(&units, hipDeviceAttributeMultiprocessorCount, 0));
  OK(hipOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, fill, 256, 32768));
  EXPECT(lanes == all.warpSize && units == all.multiProcessorCount);
  std::printf("%s %d %d %zu %d\n", all.gcnArchName, lanes, units, all.sharedMemPerBlock, blocks);
  return overrun();
}

int errors() {
  int *device = allocated(), host[N + 1];
  hipEvent_t event;
  float time;
  EXPECT(hipMemcpy(host, device, BYTES + 1, hipMemcpyDeviceToHost) == hipErrorInvalidValue);
  EXPECT(hipPeekAtLastError() == hipErrorInvalidValue && hipGetLastError() == hipErrorInvalidValue);
  OK(hipGetLastError());
  EXPECT(hipMemcpy(host, device, 4, hipMemcpyKind(9)) == hipErrorInvalidMemcpyDirection);
  EXPECT(hipMemset(host, 0, 4) == hipErrorInvalidValue && hipFree(device + 1) == hipErrorInvalidValue);
  EXPECT(hipSetDevice(1) == hipErrorInvalidDevice && hipMalloc((void**)host, 1ull << 50) == hipErrorOutOfMemory);
  OK(hipEventCreate(&event));
  EXPECT(hipEventElapsedTime(&time, event, event) == hipErrorInvalidHandle);
  OK(hipFree(device));
  EXPECT(hipFree(device) == hipErrorInvalidValue);
  EXPECT(std::string(hipGetErrorName(hipErrorOutOfMemory)) == "hipErrorOutOfMemory");
  return overrun();
}

int refused() {
  if (wrong) bounded<<<1, 128>>>(allocated());
  else fill<<<0, N>>>(allocated(), 0);
  return 0;
}

__device__ int total;
__constant__ int step;
__managed__ int seen = 5;
__global__ void count() { atomicAdd(&total, step), atomicAdd(&seen, 1); }

int variables() {
  int value = 3;
  OK(hipMemcpyToSymbol(HIP_SYMBOL(step), &value, sizeof value));
  count<<<2, 50>>>();
  count<<<1, 1>>>();
  OK(hipMemcpyFromSymbol(&value, HIP_SYMBOL(total), sizeof value));
  EXPECT(value == 303 && seen == 106);
  return 0;
}

int host_memory() {
  int *pinned, *managed, *mapped, *rows, copied[2][4];
  size_t pitch;
  std::vector<int> own(N);
  OK(hipHostMalloc(&pinned, BYTES));
  OK(hipMallocManaged(&managed, BYTES));
  OK(hipHostRegister(own.data(), BYTES, 0));
  OK(hipHostGetDevicePointer((void**)&mapped, own.data(), 0));
  fill<<<1, N>>>(pinned, 1);
  twice<<<1, N>>>(pinned, managed);
  twice<<<1, N>>>(managed, mapped);
  if (!wrong) OK(hipDeviceSynchronize());
  EXPECT(pinned[9] == 10 && managed[9] == 20 && own[9] == 40);
  OK(hipMallocPitch((void**)&rows, &pitch, 16, 2));
  OK(hipMemcpy2D(rows, pitch, pinned, 32, 16, 2, hipMemcpyDefault));
  OK(hipMemcpy2D(copied, 16, rows, pitch, 16, 2, hipMemcpyDefault));
  EXPECT(copied[1][3] == 12);
  OK(hipHostUnregister(own.data()));
  OK(hipHostFree(pinned));
  return 0;
}

__global__ void square(const int* in, int* out) { out[threadIdx.x] = in[threadIdx.x] * in[threadIdx.x]; }

int unwritten() {
  int *first = allocated(), *second = allocated(), *third = allocated();
  OK(hipMemset(first, 0, wrong ? BYTES - 4 : BYTES));
  OK(hipMemcpy(second, first, BYTES, hipMemcpyDeviceToDevice));
  square<<<1, N>>>(second, third);
  return last(third) > 1;
}

int wrong_wait() {
  int *device = allocated(), *pinned;
  hipStream_t first, second;
  hipStreamCreate(&first), hipStreamCreate(&second), hipHostMalloc(&pinned, BYTES);
  fill<<<1, N, 0, first>>>(device, 1);
  hipMemcpyAsync(pinned, device, BYTES, hipMemcpyDeviceToHost, first);
  hipStreamSynchronize(wrong ? second : first);
  return pinned[0] != 1;
}

__device__ int table[16], neighbour[16];
__global__ void set_table() { table[threadIdx.x] = neighbour[threadIdx.x % 16]; }

int past_a_variable() {
  set_table<<<1, wrong ? 20 : 16>>>();
  return hipDeviceSynchronize();
}

struct Best { double value; int index; };
__global__ void pass_on(Best* out) {
  __shared__ Best all[64];
  all[threadIdx.x].value = all[threadIdx.x].index = threadIdx.x;
  __syncthreads();
  out[threadIdx.x] = all[63 - threadIdx.x];
}

int padding() {
  Best found, *out = (Best*)allocated();
  pass_on<<<1, 64>>>(out);
  hipMemcpy(&found, out, sizeof found, hipMemcpyDeviceToHost);
  return found.index != 63;
}

__global__ void show(const int* in) { printf("%d\n", in[0] + 1); }

int printed() {
  int* in = allocated();
  if (!wrong) hipMemset(in, 0, 4);
  show<<<1, 1>>>(in);
  return hipDeviceSynchronize();
}

int freed() {
  int* out = allocated();
  if (wrong) hipFree(out);
  fill<<<1, N>>>(out, 0);
  return hipDeviceSynchronize();
}

int null_stream() {
  int *first = allocated(), *second = allocated();
  hipStream_t stream;
  OK(hipStreamCreateWithFlags(&stream, wrong ? hipStreamNonBlocking : hipStreamDefault));
  OK(hipMemset(first, 0, BYTES));
  twice<<<1, N, 0, stream>>>(first, second);
  return hipDeviceSynchronize();
}

int capture() {
  int *first = allocated(), *second = allocated(), calls = 0;
  hipStream_t stream, other;
  hipEvent_t fork, join;
  hipGraph_t graph;
  hipGraphExec_t executable;
  hipStreamCreate(&stream), hipStreamCreate(&other), hipEventCreate(&fork), hipEventCreate(&join);
  OK(hipStreamBeginCapture(stream, hipStreamCaptureModeGlobal));
  if (wrong) hipEventRecord(fork, stream);
  fill<<<1, N, 0, stream>>>(first, 1);
  if (!wrong) hipEventRecord(fork, stream);
  OK(hipStreamWaitEvent(other, fork, 0));
  twice<<<1, N, 0, other>>>(first, second);
  hipEventRecord(join, other), hipStreamWaitEvent(stream, join, 0);
  OK(hipLaunchHostFunc(stream, [](void* count) { ++*(int*)count; }, &calls));
  OK(hipStreamEndCapture(stream, &graph));
  OK(hipGraphInstantiate(&executable, graph, nullptr, nullptr, 0));
  EXPECT(calls == 0);
  for (int i = 0; i < 2; ++i) OK(hipGraphLaunch(executable, stream));
  EXPECT(last(second) == 2 * N && calls == 2);
  return 0;
}

int nodes() {
  int *first = allocated(), *second = allocated(), result[N];
  void* arguments[] = {&first, &second};
  hipGraph_t graph;
  hipGraphExec_t executable;
  hipGraphNode_t filled, doubled, copied;
  hipMemsetParams set{first, 4, 1, 0, 21, N};
  hipKernelNodeParams kernel{dim3(N), nullptr, (void*)twice, dim3(1), arguments, 0};
  OK(hipGraphCreate(&graph, 0));
  OK(hipGraphAddMemsetNode(&filled, graph, nullptr, 0, &set));
  OK(hipGraphAddKernelNode(&doubled, graph, &filled, wrong ? 0 : 1, &kernel));
  OK(hipGraphAddMemcpyNode1D(&copied, graph, &doubled, 1, result, second, BYTES, hipMemcpyDeviceToHost));
  OK(hipGraphInstantiate(&executable, graph, nullptr, nullptr, 0));
  OK(hipGraphLaunch(executable, nullptr));
  OK(hipDeviceSynchronize());
  return result[7] != 42;
}

extern "C" __device__ void __ockl_grid_sync();
__global__ void rotate(int* data, int* out) {
  data[blockIdx.x * 64 + threadIdx.x] = blockIdx.x;
  __ockl_grid_sync();
  out[blockIdx.x * 64 + threadIdx.x] = data[(blockIdx.x + 2) % gridDim.x * 64];
}

int cooperative() {
  int *data = allocated(), *out = allocated();
  void* arguments[] = {&data, &out};
  OK(hipLaunchCooperativeKernel((void*)rotate, dim3(wrong ? 100000 : N / 64), dim3(64), arguments, 0, nullptr));
  return last(out) != 1;
}

__global__ void check(int limit) {
  if (threadIdx.x == 3) printf("thread %d says %.1f\n", int(threadIdx.x), 2.5);
  assert(threadIdx.x < limit);
}

int assertion() {
  check<<<1, 8>>>(wrong ? 7 : 8);
  return hipDeviceSynchronize();
}

int threads() {
  int status = 1;
  hipSetDevice(3);
  std::thread([&] { status = hipGetLastError() || overrun(); }).join();
  return status;
}

int never_waits() {
  fill<<<wrong ? 2 : 1, N>>>(allocated(), 1);
  _exit(0);
}

int lacking() {
  hipArray_t array;
  hipChannelFormatDesc format{32};
  return overrun() || hipMallocArray(&array, &format, 8) || 0;
}

int crash() {
  overrun();
  return *(volatile int*)allocated();
}

int hang() {
  overrun();
  if (fork() == 0) std::printf("child %d\n", getpid()), std::fflush(stdout);
  for (;;) pause();
}

int stops_early() {
  int *first = allocated(), *second = allocated();
  fill<<<1, N>>>(first, 1);
  EXPECT(last(first) == N);
  twice<<<1, N>>>(first, second);
  return 0;
}

int module() {
  hipModule_t loaded;
  hipFunction_t function;
  struct { int* out; int value; } arguments{allocated(), 7};
  size_t size = sizeof arguments;
  void* extra[] = {HIP_LAUNCH_PARAM_BUFFER_POINTER, &arguments, HIP_LAUNCH_PARAM_BUFFER_SIZE, &size, HIP_LAUNCH_PARAM_END};
  EXPECT(hipModuleLoad(&loaded, "absent.co") == hipErrorFileNotFound);
  OK(hipModuleLoad(&loaded, getenv("CODE_OBJECT")));
  EXPECT(hipModuleGetFunction(&function, loaded, "absent") == hipErrorNotFound);
  OK(hipModuleGetFunction(&function, loaded, "set"));
  OK(hipModuleLaunchKernel(function, 1, 1, 1, N, 1, 1, 0, nullptr, nullptr, extra));
  return last(arguments.out) != 7;
}

__global__ void on_the_heap(int** blocks, int* out, int count) {
  if (!out) {
    blocks[threadIdx.x] = new int[4]{1, 2, 3, N};
    return;
  }
  out[N - 1] = blocks[0][count - 1];
  __syncthreads();
  delete[] blocks[threadIdx.x];
}

int heap() {
  int **blocks = (int**)allocated(), *out = allocated();
  on_the_heap<<<1, 3>>>(blocks, nullptr, 0);
  on_the_heap<<<1, 3>>>(blocks, out, 4 + wrong);
  return last(out) != N;
}

// A host function holds its stream until the main thread lets it go.
int gate() {
  static std::atomic<int> opened;
  int* out = allocated();
  OK(hipLaunchHostFunc(nullptr, [](void*) { while (!opened) {} opened = 2; }, nullptr));
  fill<<<1, N>>>(out, 1);
  opened = 1;
  return last(out) != N || opened != 2;
}

extern "C" {
int hiprtcCreateProgram(void**, const char*, const char*, int, const char**, const char**);
int hiprtcCompileProgram(void*, int, const char**), hiprtcGetCodeSize(void*, size_t*), hiprtcGetCode(void*, char*);
int hiprtcGetProgramLogSize(void*, size_t*), hiprtcGetProgramLog(void*, char*);
}

int compiled_late() {
  const char *header = "#define VALUE 7", *name = "value.h", *option = wrong ? "-DSHIFT=1" : "-DSHIFT=0";
  const char* source = "#include <value.h>\nextern \"C\" __global__ void set(int* out) { out[threadIdx.x + SHIFT] = VALUE; }";
  void* program;
  size_t size;
  EXPECT(!hiprtcCreateProgram(&program, source, "set.cu", 1, &header, &name));
  EXPECT(hiprtcCompileProgram(program, 0, nullptr) == 6 && !hiprtcGetProgramLogSize(program, &size));
  std::string text(size, ' ');
  EXPECT(!hiprtcGetProgramLog(program, text.data()) && text.find("'SHIFT'") != text.npos);
  EXPECT(!hiprtcCompileProgram(program, 1, &option) && !hiprtcGetCodeSize(program, &size));
  text.resize(size);
  EXPECT(!hiprtcGetCode(program, text.data()));
  hipModule_t loaded;
  hipFunction_t function;
  int* out = allocated();
  void* arguments[] = {&out};
  OK(hipModuleLoadData(&loaded, text.data()));
  OK(hipModuleGetFunction(&function, loaded, "set"));
  OK(hipModuleLaunchKernel(function, 1, 1, 1, N, 1, 1, 0, nullptr, arguments, nullptr));
  return last(out) != 7;
}

int main(int count, char** arguments) {
#define SCENARIO(name) {#name, name}
  std::map<std::string, std::function<int()>> scenarios{
      SCENARIO(overrun), SCENARIO(properties), SCENARIO(errors), SCENARIO(refused), SCENARIO(variables),
      SCENARIO(host_memory), SCENARIO(freed), SCENARIO(null_stream), SCENARIO(capture), SCENARIO(nodes),
      SCENARIO(cooperative), SCENARIO(assertion), SCENARIO(threads), SCENARIO(never_waits), SCENARIO(lacking),
      SCENARIO(crash), SCENARIO(hang), SCENARIO(stops_early), SCENARIO(module), SCENARIO(unwritten),
      SCENARIO(wrong_wait), SCENARIO(past_a_variable), SCENARIO(padding), SCENARIO(printed), SCENARIO(heap),
      SCENARIO(gate), SCENARIO(compiled_late),
      {"nothing", [] { return 0; }}};
  wrong = count > 2;
  return scenarios.at(arguments[1])();
}
