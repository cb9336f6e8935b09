// A stand-in for libcuda.so.1. Work runs as late as NVIDIA's rules allow, which is when the host
// waits for it, so a missing wait gives a wrong result every time.

#include <cuda.h>

#include <cstring>
#include <deque>
#include <filesystem>
#include <fstream>
#include <functional>
#include <iostream>
#include <memory>
#include <mutex>
#include <sstream>

#include "emulator/block.h"
#include "emulator/machine.h"
#include "emulator/memory.h"

using Task = std::function<CUresult()>;

// NOLINTBEGIN(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)
struct CUctx_st {};
struct CUmod_st {};
struct CUfunc_st {
  const isoline::emulator::Kernel* kernel;
  unsigned most_shared_bytes = 48 * 1024;
};
struct CUgraph_st {
  std::vector<Task> tasks;
};
struct CUgraphExec_st : CUgraph_st {};
struct CUstream_st {
  std::deque<Task> tasks;
  size_t done = 0;
  std::unique_ptr<CUgraph_st> capture;
};
struct CUevent_st {
  CUstream stream = nullptr;
  size_t after = 0;  // So many of the stream's tasks.
};

namespace {

using namespace isoline::emulator;

const Machine machine;
const isoline::backends::cuda::TensorCoreClass cores = machine.cores();
std::mutex mutex;
CUctx_st context;
CUmod_st module;
thread_local CUcontext current = nullptr;
CUresult lasting_error = CUDA_SUCCESS;
std::map<const std::byte*, size_t> pinned;
size_t launches = 0;

// For calls that need a context. After a fault they all fail.
CUresult in_context(const Task& call) {
  const std::lock_guard lock(mutex);
  if (current == nullptr) return CUDA_ERROR_INVALID_CONTEXT;
  return lasting_error != CUDA_SUCCESS ? lasting_error : call();
}

CUresult run_until(CUstream stream, size_t count) {
  for (; stream->done < count && lasting_error == CUDA_SUCCESS; ++stream->done) {
    lasting_error = stream->tasks.front()();
    stream->tasks.pop_front();
  }
  return lasting_error;
}

CUresult finish(CUstream stream) {
  if (stream->capture) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  return run_until(stream, stream->done + stream->tasks.size());
}

CUresult enqueue(CUstream stream, Task task) {
  stream->capture ? stream->capture->tasks.push_back(std::move(task))
                  : stream->tasks.push_back(std::move(task));
  return CUDA_SUCCESS;
}

CUresult report(const std::string& fault) {
  std::cerr << "emulated GPU: " << fault << std::endl;
  return CUDA_ERROR_ILLEGAL_ADDRESS;
}

bool is_pinned(const void* memory, size_t bytes) {
  const auto* first = static_cast<const std::byte*>(memory);
  auto found = pinned.upper_bound(first);
  return found != pinned.begin() &&
         first + bytes <= std::prev(found)->first + std::prev(found)->second;
}

CUresult copy_bytes(void* to, const void* from, size_t bytes) {
  if (to == nullptr || from == nullptr) return report("a copy outside any allocation");
  std::memcpy(to, from, bytes);
  return CUDA_SUCCESS;
}

CUresult run_kernel(Launch launch, const std::vector<std::byte>& args) {
  if (!machine.fault_file.empty() && std::filesystem::exists(machine.fault_file)) {
    return report("a fault, as asked for");
  }
  Traffic traffic;
  launch.args = args.data();
  launch.is_reversed = ++launches % 3 == 0;
  if (!machine.traffic_file.empty()) launch.traffic = &traffic;
  if (const std::optional<std::string> fault = run(launch)) return report(*fault);
  if (launch.traffic != nullptr) {
    std::ofstream(machine.traffic_file, std::ios::app)
        << launch.kernel->name << ' ' << traffic.shared_passes << ' ' << traffic.least_shared_passes
        << ' ' << traffic.sectors << ' ' << traffic.least_sectors << '\n';
  }
  return CUDA_SUCCESS;
}

// The list ends at its first invalid entry, so only that one decides whether there is a device 0.
int first_visible_gpu() {
  const char* list = std::getenv("CUDA_VISIBLE_DEVICES");
  int first = 0;
  if (list != nullptr && !(std::istringstream(list) >> first)) return -1;
  return first < machine.gpus ? first : -1;
}

}  // namespace

#pragma GCC visibility push(default)

CUresult cuDriverGetVersion(int* version) {
  *version = machine.cuda_version;
  return CUDA_SUCCESS;
}

CUresult cuInit(unsigned /*flags*/) {
  return first_visible_gpu() < 0 ? CUDA_ERROR_NO_DEVICE : CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult error, const char** text) {
  *text = error == CUDA_ERROR_ILLEGAL_ADDRESS ? "an illegal memory access was encountered"
                                              : "the emulated driver refused a call";
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  *device = ordinal;
  return ordinal == 0 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuDeviceGetName(char* name, int size, CUdevice /*device*/) {
  std::snprintf(name, size, "emulated GPU %d (sm_%d)", first_visible_gpu(), machine.architecture);
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice /*device*/) {
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: *value = machine.architecture / 10; break;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: *value = machine.architecture % 10; break;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: *value = machine.multiprocessors; break;
    default: return CUDA_ERROR_INVALID_VALUE;
  }
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* retained, CUdevice /*device*/) {
  *retained = &context;
  return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext wanted) {
  current = wanted;
  return CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule* loaded, const void* image) {
  constexpr uint32_t kFatbinMagic = 0xBA55'ED50;
  *loaded = &module;
  return in_context([&] {
    return std::memcmp(image, &kFatbinMagic, 4) == 0 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_IMAGE;
  });
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule /*module*/, const char* name) {
  static std::map<std::string, CUfunc_st> functions;
  return in_context([&] {
    if (!Kernel::table().contains(name)) return CUDA_ERROR_NOT_FOUND;
    *function = &functions.try_emplace(name, CUfunc_st{Kernel::table()[name]}).first->second;
    return CUDA_SUCCESS;
  });
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
  constexpr int kLeastOfAnyGpu = 99 * 1024;
  return in_context([&] {
    if (attribute != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES || value > kLeastOfAnyGpu) {
      return CUDA_ERROR_INVALID_VALUE;
    }
    function->most_shared_bytes = value;
    return CUDA_SUCCESS;
  });
}

CUresult cuMemGetInfo(size_t* free, size_t* total) {
  return in_context([&] {
    *total = machine.memory;
    *free = machine.memory - bytes_in_use();
    return CUDA_SUCCESS;
  });
}

CUresult cuMemAlloc(CUdeviceptr* address, size_t bytes) {
  return in_context([&] {
    if (bytes == 0) return CUDA_ERROR_INVALID_VALUE;
    if (bytes > machine.memory - bytes_in_use()) return CUDA_ERROR_OUT_OF_MEMORY;
    *address = allocate(bytes);
    return CUDA_SUCCESS;
  });
}

// The real one may wait for the GPU, but need not.
CUresult cuMemFree(CUdeviceptr address) {
  return in_context([&] { return release(address) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE; });
}

CUresult cuMemAllocHost(void** memory, size_t bytes) {
  return in_context([&] {
    auto* first = new std::byte[bytes];
    std::fill_n(first, bytes, std::byte{0xFF});
    pinned[first] = bytes;
    *memory = first;
    return CUDA_SUCCESS;
  });
}

CUresult cuMemFreeHost(void* memory) {
  return in_context([&] {
    if (pinned.erase(static_cast<std::byte*>(memory)) == 0) return CUDA_ERROR_INVALID_VALUE;
    delete[] static_cast<std::byte*>(memory);
    return CUDA_SUCCESS;
  });
}

// Pageable memory is staged before the call returns. Pinned memory is read when the copy runs.
CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t bytes, CUstream stream) {
  return in_context([&] {
    if (is_pinned(from, bytes)) {
      return enqueue(stream, [=] {
        return copy_bytes(find_bytes(to, bytes), is_pinned(from, bytes) ? from : nullptr, bytes);
      });
    }
    return enqueue(stream, [=, staged = std::string(static_cast<const char*>(from), bytes)] {
      return copy_bytes(find_bytes(to, bytes), staged.data(), bytes);
    });
  });
}

// NVIDIA says only that a copy to pageable memory might be synchronous.
CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t bytes, CUstream stream) {
  return in_context([&] {
    return enqueue(stream, [=] { return copy_bytes(to, find_bytes(from, bytes), bytes); });
  });
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
  return in_context([&] {
    return enqueue(
        stream, [=] { return copy_bytes(find_bytes(to, bytes), find_bytes(from, bytes), bytes); });
  });
}

CUresult cuStreamCreate(CUstream* stream, unsigned /*flags*/) {
  return in_context([&] {
    *stream = new CUstream_st;
    return CUDA_SUCCESS;
  });
}

// Its work is still done.
CUresult cuStreamDestroy(CUstream stream) {
  return in_context([&] { return finish(std::unique_ptr<CUstream_st>(stream).get()); });
}

CUresult cuStreamSynchronize(CUstream stream) {
  return in_context([&] { return finish(stream); });
}

CUresult cuEventCreate(CUevent* event, unsigned /*flags*/) {
  return in_context([&] {
    *event = new CUevent_st;
    return CUDA_SUCCESS;
  });
}

CUresult cuEventDestroy(CUevent event) {
  delete event;
  return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
  return in_context([&] {
    *event = {stream, stream->done + stream->tasks.size()};
    return CUDA_SUCCESS;
  });
}

CUresult cuEventSynchronize(CUevent event) {
  return in_context([&] {
    return event->stream != nullptr ? run_until(event->stream, event->after) : CUDA_SUCCESS;
  });
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                        unsigned threads, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                        CUstream stream, void** parameters, void** /*extra*/) {
  return in_context([&] {
    const Kernel& kernel = *function->kernel;
    if (grid_x == 0 || grid_y == 0 || grid_y > 65'535 || grid_z * block_y * block_z != 1 ||
        threads == 0 || threads % kWarpSize != 0 || threads > kernel.most_threads ||
        shared_bytes > function->most_shared_bytes) {
      return CUDA_ERROR_INVALID_VALUE;
    }
    const auto* first = static_cast<const std::byte*>(parameters[0]);
    const Launch launch{&kernel, grid_x, grid_y, threads, shared_bytes, nullptr, cores};
    return enqueue(stream, [launch, args = std::vector(first, first + kernel.args_bytes)] {
      return run_kernel(launch, args);
    });
  });
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode /*mode*/) {
  return in_context([&] {
    if (stream->capture) return CUDA_ERROR_ILLEGAL_STATE;
    stream->capture = std::make_unique<CUgraph_st>();
    return CUDA_SUCCESS;
  });
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph* graph) {
  return in_context([&] {
    *graph = stream->capture.release();
    return *graph != nullptr ? CUDA_SUCCESS : CUDA_ERROR_ILLEGAL_STATE;
  });
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec* instance, CUgraph graph,
                                     unsigned long long /*flags*/) {
  return in_context([&] {
    *instance = new CUgraphExec_st{*graph};
    return CUDA_SUCCESS;
  });
}

CUresult cuGraphDestroy(CUgraph graph) {
  delete graph;
  return CUDA_SUCCESS;
}

// A launch that is in flight still ends.
CUresult cuGraphExecDestroy(CUgraphExec instance) {
  delete instance;
  return CUDA_SUCCESS;
}

CUresult cuGraphLaunch(CUgraphExec instance, CUstream stream) {
  return in_context([&] {
    for (const Task& task : instance->tasks) enqueue(stream, task);
    return CUDA_SUCCESS;
  });
}
// NOLINTEND(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)

#pragma GCC visibility pop
