// Fake CUDA runtime with two GPUs: the host cannot read device memory, kernels are no-ops, and calls are logged.
// This file defines the functions that need an implementation; build.py generates stubs for the others.
#include <cuda_runtime_api.h>
#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <unistd.h>

#include <climits>
#include <cstdarg>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <string>

#include "fake_cuda.h"

namespace {

constexpr int kCudaVersion = 13000;
constexpr size_t kTotalMemory = 80ull << 30;
constexpr int kMultiprocessorCount = 132;
constexpr int kWarpSize = 32;
constexpr int kMaxThreadsPerBlock = 1024;
constexpr int kMaxGridYZ = 65535;
constexpr int kSharedPerBlock = 49152;
constexpr int kSharedPerBlockOptin = 232448;
constexpr int kSharedPerMultiprocessor = 233472;

constexpr size_t kPageSize = 4096;
constexpr size_t kAddressSpaceSize = 1ull << 38;
constexpr size_t kCopyLimit = 1 << 20;  // Copies of this size or more (weights) are logged but skipped.

// Device pointers are in a PROT_NONE range, so a host access segfaults. Their data is stored in a shadow range.
char* device_base;
char* shadow_base;
size_t next_device_offset;
std::map<void*, size_t> device_blocks;
std::map<void*, size_t> pinned_blocks;

// ONNX Runtime loads weights from several threads. This mutex guards the block maps and the log.
std::recursive_mutex mutex;
using Lock = std::lock_guard<std::recursive_mutex>;

struct {
  bool active;
  bool invalidated;
  cudaStream_t stream;
  cudaStreamCaptureMode mode;
  int node_count;
} capture;

// The <<<...>>> of the launch in progress.
struct {
  dim3 grid;
  dim3 block;
  size_t shared_memory;
  void* stream;
} pending_launch;

cudaError_t last_error;
int current_device;
pid_t initializer_pid;
uintptr_t last_handle = 0x1000;

// Never destroyed, so it is usable while other libraries load and unload.
std::map<const void*, std::string>& get_kernel_names() {
  static auto* names = new std::map<const void*, std::string>;
  return *names;
}

// Streams, events, graphs and libraries are opaque unique integers.
template <typename Handle>
cudaError_t create_handle(Handle* handle) {
  *handle = reinterpret_cast<Handle>(++last_handle);
  return cudaSuccess;
}

cudaError_t set_last_error(cudaError_t error) {
  last_error = error;
  return error;
}

cudaError_t invalidate_capture(const char* call) {
  log_call("FAULT %s during capture", call);
  capture.invalidated = true;
  return set_last_error(cudaErrorStreamCaptureUnsupported);
}

bool is_capturing(cudaStream_t stream) {
  return capture.active && stream == capture.stream;
}

bool is_allocation_forbidden() {
  return capture.active && capture.mode != cudaStreamCaptureModeRelaxed;
}

int get_compute_capability() {
  const char* value = getenv("FAKE_CUDA_SM");
  return value ? atoi(value) : 90;
}

size_t round_up_to_page(size_t size) {
  return (size + kPageSize - 1) / kPageSize * kPageSize;
}

char* reserve_address_space(int protection) {
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  return static_cast<char*>(mmap(nullptr, kAddressSpaceSize, protection, flags, -1, 0));
}

void initialize_runtime() {
  if (!initializer_pid) {
    initializer_pid = getpid();
    log_call("INIT");
    // FAKE_CUDA_EXCLUSIVE names a lock file, which a process holds until it exits, like an exclusive context.
    const char* lock_path = getenv("FAKE_CUDA_EXCLUSIVE");
    if (lock_path && flock(open(lock_path, O_CREAT | O_RDWR | O_CLOEXEC, 0600), LOCK_EX | LOCK_NB)) {
      log_call("FAULT second process in exclusive mode");
    }
    device_base = reserve_address_space(PROT_NONE);
    shadow_base = reserve_address_space(PROT_READ | PROT_WRITE);
  } else if (initializer_pid != getpid()) {
    log_call("FAULT used after fork");  // Real CUDA does not survive a fork.
  }
}

bool is_device_pointer(const void* pointer) {
  const char* address = static_cast<const char*>(pointer);
  return device_base && address >= device_base && address < device_base + kAddressSpaceSize;
}

bool is_pinned_pointer(const void* pointer) {
  Lock lock(mutex);
  auto block = pinned_blocks.upper_bound(const_cast<void*>(pointer));
  if (block == pinned_blocks.begin()) {
    return false;
  }
  --block;
  return static_cast<const char*>(pointer) < static_cast<char*>(block->first) + block->second;
}

const char* get_memory_type(const void* pointer) {
  if (is_device_pointer(pointer)) {
    return "dev";
  }
  return is_pinned_pointer(pointer) ? "pinned" : "pageable";
}

// Returns the host-accessible address of the data at `pointer`.
void* get_host_address(const void* pointer) {
  if (is_device_pointer(pointer)) {
    return shadow_base + (static_cast<const char*>(pointer) - device_base);
  }
  return const_cast<void*>(pointer);
}

void copy_if_small(void* destination, const void* source, size_t size) {
  if (size < kCopyLimit) {
    memcpy(get_host_address(destination), get_host_address(source), size);
  }
}

cudaError_t launch_kernel(const void* kernel, dim3 grid, dim3 block, cudaStream_t stream) {
  auto entry = get_kernel_names().find(kernel);
  const char* name = entry == get_kernel_names().end() ? "?" : entry->second.c_str();
  log_call("kernel %s g=%u,%u,%u b=%u,%u,%u s=%p", name, grid.x, grid.y, grid.z, block.x, block.y, block.z, stream);

  unsigned threads = block.x * block.y * block.z;
  bool valid_grid = grid.x && grid.y && grid.z && grid.y <= kMaxGridYZ && grid.z <= kMaxGridYZ;
  bool valid_block = threads && threads <= kMaxThreadsPerBlock;
  if (!valid_grid || !valid_block) {
    log_call("FAULT launch config");
    return set_last_error(cudaErrorInvalidConfiguration);
  }
  if (capture.active && stream != capture.stream) {
    log_call("FAULT kernel launched outside the capturing stream");
  }
  capture.node_count++;
  return cudaSuccess;
}

int get_device_attribute(cudaDeviceAttr attribute) {
  switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor:
      return get_compute_capability() / 10;
    case cudaDevAttrComputeCapabilityMinor:
      return get_compute_capability() % 10;
    case cudaDevAttrMultiProcessorCount:
      return kMultiprocessorCount;
    case cudaDevAttrMaxSharedMemoryPerBlock:
      return kSharedPerBlock;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin:
      return kSharedPerBlockOptin;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor:
      return kSharedPerMultiprocessor;
    case cudaDevAttrMaxGridDimX:
      return INT_MAX;
    case cudaDevAttrWarpSize:
      return kWarpSize;
    default:
      return 1024;  // A plausible limit, and true for a flag.
  }
}

}  // namespace

extern "C" {

// Appends "PID [CAP ]message" to the log. The generated libraries call it too.
void log_call(const char* format, ...) {
  Lock lock(mutex);
  static FILE* file;
  static pid_t opener_pid;
  if (opener_pid != getpid()) {
    opener_pid = getpid();
    const char* path = getenv("FAKE_CUDA_LOG");
    file = path ? fopen(path, "a") : nullptr;
  }
  if (!file) {
    return;
  }
  va_list arguments;
  va_start(arguments, format);
  fprintf(file, "%d %s", opener_pid, capture.active ? "CAP " : "");
  vfprintf(file, format, arguments);
  fputc('\n', file);
  fflush(file);
  va_end(arguments);
}

size_t get_allocated_bytes() {
  Lock lock(mutex);
  size_t total = 0;
  for (const auto& block : device_blocks) {
    total += block.second;
  }
  return total;
}

// ---- Kernels. Code compiled by nvcc calls the __cuda* functions.

void** __cudaRegisterFatBinary(void*) {
  static void* handle;
  return &handle;
}

void __cudaRegisterFunction(void**, const char* function, char*, const char* name, int, void*, void*, void*, void*,
                            int*) {
  get_kernel_names()[function] = name;
}

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_memory, void* stream) {
  pending_launch = {grid, block, shared_memory, stream};
  return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared_memory, void** stream) {
  *grid = pending_launch.grid;
  *block = pending_launch.block;
  *shared_memory = pending_launch.shared_memory;
  *stream = pending_launch.stream;
  return cudaSuccess;
}

cudaError_t __cudaGetKernel(const void** kernel, const void* function) {
  *kernel = function;
  return cudaSuccess;
}

cudaError_t __cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void**, size_t, cudaStream_t stream) {
  return launch_kernel(kernel, grid, block, stream);
}

cudaError_t cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void**, size_t, cudaStream_t stream) {
  return launch_kernel(kernel, grid, block, stream);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* kernel, void**) {
  return launch_kernel(kernel, config->gridDim, config->blockDim, config->stream);
}

cudaError_t cudaLibraryLoadData(cudaLibrary_t* library, const void*, cudaJitOption*, void**, unsigned,
                                cudaLibraryOption*, void**, unsigned) {
  return create_handle(library);
}

cudaError_t cudaLibraryGetKernel(cudaKernel_t* kernel, cudaLibrary_t, const char* name) {
  create_handle(kernel);
  get_kernel_names()[*kernel] = name;
  return cudaSuccess;
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
  *attributes = {};
  attributes->maxThreadsPerBlock = kMaxThreadsPerBlock;
  attributes->ptxVersion = get_compute_capability();
  attributes->binaryVersion = get_compute_capability();
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int, size_t, unsigned) {
  *blocks = 2;
  return cudaSuccess;
}

// ---- The device.

cudaError_t cudaGetDeviceCount(int* count) {
  initialize_runtime();
  *count = count_visible_gpus();
  return *count ? cudaSuccess : cudaErrorNoDevice;
}

cudaError_t cudaGetDevice(int* device) {
  initialize_runtime();
  *device = current_device;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  initialize_runtime();
  if (device >= count_visible_gpus()) {
    return cudaErrorInvalidDevice;
  }
  current_device = device;
  return cudaSuccess;
}

cudaError_t cudaDriverGetVersion(int* version) {
  *version = kCudaVersion;
  return cudaSuccess;
}

cudaError_t cudaRuntimeGetVersion(int* version) {
  *version = kCudaVersion;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  initialize_runtime();
  *properties = {};
  strcpy(properties->name, get_gpu_name(get_gpu_index(device)));
  properties->major = get_compute_capability() / 10;
  properties->minor = get_compute_capability() % 10;
  properties->totalGlobalMem = kTotalMemory;
  properties->warpSize = kWarpSize;
  properties->maxThreadsPerBlock = kMaxThreadsPerBlock;
  properties->maxThreadsDim[0] = kMaxThreadsPerBlock;
  properties->maxThreadsDim[1] = kMaxThreadsPerBlock;
  properties->maxThreadsDim[2] = 64;
  properties->maxGridSize[0] = INT_MAX;
  properties->maxGridSize[1] = kMaxGridYZ;
  properties->maxGridSize[2] = kMaxGridYZ;
  properties->multiProcessorCount = kMultiprocessorCount;
  properties->sharedMemPerBlock = kSharedPerBlock;
  properties->sharedMemPerBlockOptin = kSharedPerBlockOptin;
  properties->sharedMemPerMultiprocessor = kSharedPerMultiprocessor;
  properties->maxThreadsPerMultiProcessor = 2048;
  properties->maxBlocksPerMultiProcessor = 32;
  properties->regsPerBlock = 65536;
  properties->regsPerMultiprocessor = 65536;
  properties->l2CacheSize = 50 << 20;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  *value = get_device_attribute(attribute);
  return cudaSuccess;
}

// ---- Memory.

cudaError_t cudaMemGetInfo(size_t* available, size_t* total) {
  *available = kTotalMemory;
  *total = kTotalMemory;
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** pointer, size_t size) {
  Lock lock(mutex);
  initialize_runtime();
  log_call("malloc %zu gpu=%d", size, get_gpu_index(current_device));
  if (is_allocation_forbidden()) {
    return invalidate_capture("cudaMalloc");
  }
  *pointer = device_base + next_device_offset;
  device_blocks[*pointer] = size;
  next_device_offset += round_up_to_page(size) + kPageSize;  // Adds a guard page. Addresses are never reused.
  return cudaSuccess;
}

cudaError_t cudaFree(void* pointer) {
  Lock lock(mutex);
  if (pointer) {
    size_t size = device_blocks[pointer];
    log_call("free %zu", size);
    madvise(get_host_address(pointer), size, MADV_DONTNEED);
    device_blocks.erase(pointer);
  }
  return cudaSuccess;
}

cudaError_t cudaMallocHost(void** pointer, size_t size) {
  Lock lock(mutex);
  log_call("mallochost %zu", size);
  if (is_allocation_forbidden()) {
    return invalidate_capture("cudaMallocHost");
  }
  *pointer = aligned_alloc(kPageSize, round_up_to_page(size));
  pinned_blocks[*pointer] = size;
  return cudaSuccess;
}

cudaError_t cudaHostAlloc(void** pointer, size_t size, unsigned) {
  return cudaMallocHost(pointer, size);
}

cudaError_t cudaFreeHost(void* pointer) {
  Lock lock(mutex);
  pinned_blocks.erase(pointer);
  free(pointer);
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  *attributes = {};
  attributes->type = is_device_pointer(pointer) ? cudaMemoryTypeDevice : cudaMemoryTypeUnregistered;
  return cudaSuccess;
}

cudaError_t cudaMemcpy(void* destination, const void* source, size_t size, cudaMemcpyKind) {
  log_call("memcpy %s->%s %zu", get_memory_type(source), get_memory_type(destination), size);
  if (capture.active) {
    return invalidate_capture("cudaMemcpy");
  }
  copy_if_small(destination, source, size);
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* destination, const void* source, size_t size, cudaMemcpyKind, cudaStream_t stream) {
  log_call("memcpyasync %s->%s %zu src=%p s=%p", get_memory_type(source), get_memory_type(destination), size, source,
           stream);
  capture.node_count++;
  if (!capture.active) {
    copy_if_small(destination, source, size);
  }
  return cudaSuccess;
}

cudaError_t cudaMemcpy2DAsync(void* destination, size_t, const void* source, size_t, size_t, size_t, cudaMemcpyKind,
                              cudaStream_t) {
  log_call("memcpy2d %s->%s", get_memory_type(source), get_memory_type(destination));
  capture.node_count++;
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void*, int, size_t size, cudaStream_t) {
  log_call("memset %zu", size);
  capture.node_count++;
  return cudaSuccess;
}

// ---- Streams and events.

cudaError_t cudaStreamCreate(cudaStream_t* stream) {
  return create_handle(stream);
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  create_handle(stream);
  log_call("stream %p flags %u", *stream, flags);
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) {
  return create_handle(stream);
}

cudaError_t cudaEventCreate(cudaEvent_t* event) {
  return create_handle(event);
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  return create_handle(event);
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  log_call("streamsync %p", stream);
  return is_capturing(stream) ? invalidate_capture("cudaStreamSynchronize") : cudaSuccess;
}

cudaError_t cudaDeviceSynchronize() {
  log_call("devicesync");
  return capture.active ? invalidate_capture("cudaDeviceSynchronize") : cudaSuccess;
}

cudaError_t cudaLaunchHostFunc(cudaStream_t, cudaHostFn_t function, void* data) {
  log_call("hostfunc");
  if (!capture.active) {
    function(data);
  }
  return cudaSuccess;
}

// ---- Graphs. One capture at a time; a replay is only logged.

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  log_call("begincapture mode %d", mode);
  capture = {};
  capture.active = true;
  capture.stream = stream;
  capture.mode = mode;
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t, cudaGraph_t* graph) {
  capture.active = false;
  log_call("endcapture %d nodes", capture.node_count);
  if (capture.invalidated) {
    *graph = nullptr;
    return set_last_error(cudaErrorStreamCaptureInvalidated);
  }
  return create_handle(graph);
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  *status = is_capturing(stream) ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t* executable, cudaGraph_t, unsigned long long) {
  return create_handle(executable);
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t, cudaStream_t) {
  log_call("graphlaunch");
  return cudaSuccess;
}

// ---- Errors.

cudaError_t cudaGetLastError() {
  cudaError_t error = last_error;
  last_error = cudaSuccess;
  return error;
}

cudaError_t cudaPeekAtLastError() {
  return last_error;
}

const char* cudaGetErrorString(cudaError_t error) {
  switch (error) {
    case cudaErrorStreamCaptureUnsupported:
      return "operation not permitted when stream is capturing";
    case cudaErrorStreamCaptureInvalidated:
      return "operation failed due to a previous error during capture";
    case cudaErrorInvalidConfiguration:
      return "invalid configuration argument";
    case cudaErrorNoDevice:
      return "no CUDA-capable device is detected";
    case cudaErrorInvalidDevice:
      return "invalid device ordinal";
    default:
      return "stub error";
  }
}

const char* cudaGetErrorName(cudaError_t error) {
  return cudaGetErrorString(error);
}

}  // extern "C"
