// A stand-in for libcuda.so.1. Work runs as late as NVIDIA's rules allow, which is when the host
// waits for it, so a missing wait gives a wrong result every time.

#include <cuda.h>

#include <array>
#include <cstring>
#include <deque>
#include <fstream>
#include <functional>
#include <iostream>
#include <memory>
#include <mutex>
#include <optional>
#include <sstream>
#include <utility>

#include "backends/cuda/kernels/args.h"
#include "emulator/block.h"
#include "emulator/captured_graph.h"
#include "emulator/hopper.h"
#include "emulator/machine.h"
#include "emulator/memory.h"

using Task = std::function<CUresult()>;

// NOLINTBEGIN(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)
struct CUctx_st {
  int gpu;
  CUresult lasting_error = CUDA_SUCCESS;
};
struct CUmod_st {};
struct CUfunc_st {
  const isoline::emulator::Kernel* kernel;
  unsigned most_shared_bytes = 48 * 1024;
};
struct CUgraph_st : isoline::emulator::CapturedGraph<Task> {};
struct CUgraphExec_st {
  std::array<std::vector<CUgraph_st::Turn>, 2> orders;  // Launches take them in turn.
};
// The graph that a stream adds to, and what its next task must wait for there.
struct Capture {
  std::shared_ptr<CUgraph_st> graph;
  CUgraph_st::Nodes ends;
};
struct CUstream_st {
  CUcontext context;
  std::deque<Task> tasks;
  size_t done = 0;
  std::optional<Capture> capture;
};
struct CUevent_st {
  CUstream stream = nullptr;
  size_t after = 0;  // So many of the stream's tasks.
  std::optional<Capture> capture;
};

namespace {

using namespace isoline::emulator;

const Machine machine;
std::mutex mutex;
std::map<int, CUctx_st> contexts;
std::deque<CUstream_st> streams;  // Never freed, since an event may outlive its stream.
CUmod_st module;
thread_local CUcontext current = nullptr;
std::map<const std::byte*, size_t> pinned;
size_t launches = 0;
size_t graph_launches = 0;
uint64_t unordered_launches = 0;  // Of the graph's kernel that is about to run.

// For calls that need a context. After a fault on its GPU they all fail.
CUresult in_context(const Task& call) {
  const std::lock_guard lock(mutex);
  if (current == nullptr) return CUDA_ERROR_INVALID_CONTEXT;
  return current->lasting_error != CUDA_SUCCESS ? current->lasting_error : call();
}

CUresult run_until(CUstream stream, size_t count) {
  CUresult& lasting_error = stream->context->lasting_error;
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
  if (auto& capture = stream->capture) {
    capture->ends = {capture->graph->add(std::move(task), capture->ends)};
  } else {
    stream->tasks.push_back(std::move(task));
  }
  return CUDA_SUCCESS;
}

CUresult report(const std::string& fault) {
  std::cerr << "emulated GPU: " << fault << '\n';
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

// An idle GPU passes the probe of its tensor cores, samples token 0, and computes nothing else.
bool is_skipped(const Launch& launch, const std::vector<std::byte>& args) {
  using isoline::backends::cuda::SampleArgs;
  using isoline::backends::cuda::SampleOut;
  const std::string_view name = launch.kernel->name;
  if (!machine.is_idle || name == "probe_mma") return false;
  if (name == "sample") {
    const auto out =
        reinterpret_cast<uint64_t>(reinterpret_cast<const SampleArgs*>(args.data())->out);
    std::fill_n(reinterpret_cast<SampleOut*>(find_bytes(out, 0, launch.gpu)), launch.grid_x,
                SampleOut{.is_finite = 1, .total = 1});
  }
  return true;
}

CUresult run_kernel(Launch launch, const std::vector<std::byte>& args, size_t chain) {
  launch.unordered = std::exchange(unordered_launches, 0);
  if (!machine.launches_file.empty()) {
    std::ofstream(machine.launches_file, std::ios::app)
        << launch.kernel->name << ' ' << launch.grid_x * launch.grid_y << ' ' << launch.threads
        << ' ' << launch.shared_bytes << ' ' << chain << '\n';
  }
  if (is_skipped(launch, args)) return CUDA_SUCCESS;
  if (std::ifstream file(machine.fault_file); file) {
    if (int gpu = 0; !(file >> gpu) || gpu == launch.gpu) return report("a fault, as asked for");
  }
  Traffic traffic;
  alignas(TensorMap) std::array<std::byte, 4096> aligned;
  std::ranges::copy(args, aligned.begin());
  launch.args = aligned.data();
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

// The list ends at its first invalid entry.
std::vector<int> visible_gpus() {
  std::vector<int> gpus;
  const char* list = std::getenv("CUDA_VISIBLE_DEVICES");
  for (int gpu = 0; list == nullptr && gpu < machine.gpus; ++gpu) gpus.push_back(gpu);
  std::istringstream entries(list != nullptr ? list : "");
  for (int gpu = 0; entries >> gpu && gpu >= 0 && gpu < machine.gpus; entries.ignore()) {
    gpus.push_back(gpu);
  }
  return gpus;
}

// Work for a stream needs that stream's context.
CUresult in_context_of(CUstream stream, const Task& call) {
  return in_context(
      [&] { return stream->context == current ? call() : CUDA_ERROR_INVALID_HANDLE; });
}

}  // namespace

#pragma GCC visibility push(default)

CUresult cuDriverGetVersion(int* version) {
  *version = machine.cuda_version;
  return CUDA_SUCCESS;
}

CUresult cuInit(unsigned /*flags*/) {
  return visible_gpus().empty() ? CUDA_ERROR_NO_DEVICE : CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult error, const char** text) {
  *text = error == CUDA_ERROR_ILLEGAL_ADDRESS ? "an illegal memory access was encountered"
                                              : "the emulated driver refused a call";
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int* count) {
  *count = static_cast<int>(visible_gpus().size());
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  if (static_cast<size_t>(ordinal) >= visible_gpus().size()) return CUDA_ERROR_INVALID_DEVICE;
  *device = visible_gpus()[ordinal];
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetName(char* name, int size, CUdevice device) {
  std::snprintf(name, size, "emulated GPU %d (sm_%d)", device, machine.architecture_of(device));
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  const int architecture = machine.architecture_of(device);
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_INTEGRATED: *value = architecture == 121 ? 1 : 0; break;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: *value = architecture / 10; break;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: *value = architecture % 10; break;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: *value = machine.multiprocessors; break;
    default: return CUDA_ERROR_INVALID_VALUE;
  }
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* retained, CUdevice device) {
  const std::lock_guard lock(mutex);
  *retained = &contexts.try_emplace(device, CUctx_st{device}).first->second;
  return CUDA_SUCCESS;
}

CUresult cuCtxEnablePeerAccess(CUcontext /*peer*/, unsigned /*flags*/) {
  return CUDA_ERROR_PEER_ACCESS_UNSUPPORTED;  // As between consumer cards. Copies still work.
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
  static std::map<std::pair<CUcontext, std::string>, CUfunc_st> functions;
  return in_context([&] {
    if (!Kernel::table().contains(name)) return CUDA_ERROR_NOT_FOUND;
    *function =
        &functions.try_emplace({current, name}, CUfunc_st{Kernel::table()[name]}).first->second;
    return CUDA_SUCCESS;
  });
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
  return in_context([&] {
    if (attribute == CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT) return CUDA_SUCCESS;
    const int most = (machine.architecture_of(current->gpu) == 90 ? 227 : 99) * 1024;
    if (attribute != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES || value > most) {
      return CUDA_ERROR_INVALID_VALUE;
    }
    function->most_shared_bytes = value;
    return CUDA_SUCCESS;
  });
}

CUresult cuMemGetInfo(size_t* free, size_t* total) {
  return in_context([&] {
    *total = machine.memory;
    *free = machine.memory - bytes_in_use(current->gpu);
    return CUDA_SUCCESS;
  });
}

CUresult cuMemAlloc(CUdeviceptr* address, size_t bytes) {
  return in_context([&] {
    if (bytes == 0) return CUDA_ERROR_INVALID_VALUE;
    if (bytes > machine.memory - bytes_in_use(current->gpu)) return CUDA_ERROR_OUT_OF_MEMORY;
    *address = allocate(bytes, current->gpu);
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
  return in_context_of(stream, [&] {
    // An idle GPU takes only the probe's operands, so its checks at start find nothing different.
    if (machine.is_idle && bytes > 512) return CUDA_SUCCESS;
    const auto target = [=] { return find_bytes(to, bytes, stream->context->gpu); };
    if (is_pinned(from, bytes)) {
      return enqueue(stream, [=] {
        return copy_bytes(target(), is_pinned(from, bytes) ? from : nullptr, bytes);
      });
    }
    return enqueue(stream, [=, staged = std::string(static_cast<const char*>(from), bytes)] {
      return copy_bytes(target(), staged.data(), bytes);
    });
  });
}

// NVIDIA says only that a copy to pageable memory might be synchronous.
CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t bytes, CUstream stream) {
  return in_context_of(stream, [&] {
    return enqueue(stream, [=] {
      return copy_bytes(to, find_bytes(from, bytes, stream->context->gpu), bytes);
    });
  });
}

CUresult cuMemcpyPeerAsync(CUdeviceptr to, CUcontext target, CUdeviceptr from, CUcontext source,
                           size_t bytes, CUstream stream) {
  return in_context_of(stream, [&] {
    return enqueue(stream, [=] {
      return copy_bytes(find_bytes(to, bytes, target->gpu), find_bytes(from, bytes, source->gpu),
                        bytes);
    });
  });
}

CUresult cuStreamCreate(CUstream* stream, unsigned /*flags*/) {
  return in_context([&] {
    *stream = &streams.emplace_back(CUstream_st{current});
    return CUDA_SUCCESS;
  });
}

// Its work is still done.
CUresult cuStreamDestroy(CUstream stream) {
  return in_context([&] { return finish(stream); });
}

// It waits for what the event stands for now, whatever is recorded later.
CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned /*flags*/) {
  return in_context_of(stream, [&] {
    if (event->stream == nullptr) return CUDA_SUCCESS;
    // An event that was captured draws the stream into its graph.
    if (event->capture && !stream->capture) stream->capture = {event->capture->graph, {}};
    if (stream->capture) {
      if (!event->capture || event->capture->graph != stream->capture->graph) {
        return CUDA_ERROR_STREAM_CAPTURE_ISOLATION;
      }
      stream->capture->ends.insert(event->capture->ends.begin(), event->capture->ends.end());
      return CUDA_SUCCESS;
    }
    return enqueue(stream, [until = *event] { return run_until(until.stream, until.after); });
  });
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
  return in_context_of(stream, [&] {
    *event = {stream, stream->done + stream->tasks.size(), stream->capture};
    return CUDA_SUCCESS;
  });
}

CUresult cuEventSynchronize(CUevent event) {
  return in_context([&] {
    return event->stream != nullptr ? run_until(event->stream, event->after) : CUDA_SUCCESS;
  });
}

// Only for matrices of bytes.
CUresult cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank,
                                void* data, const cuuint64_t* sizes, const cuuint64_t* strides,
                                const cuuint32_t* box, const cuuint32_t* /*steps*/,
                                CUtensorMapInterleave /*interleave*/, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion /*promotion*/,
                                CUtensorMapFloatOOBfill /*fill*/) {
  const bool is_swizzled = swizzle == CU_TENSOR_MAP_SWIZZLE_128B;
  if (type != CU_TENSOR_MAP_DATA_TYPE_UINT8 || rank != 2 || sizes[0] * sizes[1] == 0 ||
      (reinterpret_cast<uint64_t>(data) | strides[0] | box[0]) % 16 != 0 || strides[0] < sizes[0] ||
      box[1] - 1 >= 256 || box[0] > 128 || is_swizzled != (box[0] == 128)) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  const BoxedMatrix matrix{
      static_cast<std::byte*>(data), sizes[0], sizes[1], strides[0], box[0], box[1], is_swizzled};
  std::memcpy(map, &matrix, sizeof matrix);
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** parameters,
                          void** /*extra*/) {
  return in_context_of(config->hStream, [&] {
    const Kernel& kernel = *function->kernel;
    Launch launch{.kernel = &kernel,
                  .grid_x = config->gridDimX,
                  .grid_y = config->gridDimY,
                  .threads = config->blockDimX,
                  .shared_bytes = config->sharedMemBytes,
                  .cores = machine.cores(current->gpu),
                  .wgmma_cores = machine.wgmma_cores(current->gpu),
                  .is_on_hopper = machine.architecture_of(current->gpu) == 90,
                  .gpu = current->gpu};
    bool knows_attributes = config->numAttrs == 0 || machine.architecture_of(launch.gpu) >= 90;
    for (const CUlaunchAttribute& each : std::span(config->attrs, config->numAttrs)) {
      if (each.id == CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION) {
        launch.cluster = each.value.clusterDim.x;
        knows_attributes &= launch.cluster == 2 && launch.grid_x % 2 == 0;
      } else {
        launch.starts_early = true;
        knows_attributes &= each.id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
      }
    }
    if (launch.grid_x == 0 || launch.grid_y == 0 || launch.grid_y > 65'535 ||
        config->gridDimZ * config->blockDimY * config->blockDimZ != 1 || launch.threads == 0 ||
        launch.threads % kWarpSize != 0 || launch.threads > kernel.most_threads ||
        launch.shared_bytes > function->most_shared_bytes || !knows_attributes) {
      return CUDA_ERROR_INVALID_VALUE;
    }
    const auto* first = static_cast<const std::byte*>(parameters[0]);
    const std::optional<Capture>& capture = config->hStream->capture;
    const size_t chain = capture ? capture->graph->longest_chain(capture->ends) + 1 : 0;
    return enqueue(config->hStream, [=, args = std::vector(first, first + kernel.args_bytes)] {
      return run_kernel(launch, args, chain);
    });
  });
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode /*mode*/) {
  return in_context([&] {
    if (stream->capture) return CUDA_ERROR_ILLEGAL_STATE;
    stream->capture = {std::make_shared<CUgraph_st>(), {}};
    return CUDA_SUCCESS;
  });
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph* graph) {
  return in_context([&] {
    if (!stream->capture) return CUDA_ERROR_ILLEGAL_STATE;
    const Capture capture = *stream->capture;
    for (CUstream_st& each : streams) {
      if (each.capture && each.capture->graph == capture.graph) each.capture.reset();
    }
    if (!capture.graph->ends_in(capture.ends)) return CUDA_ERROR_STREAM_CAPTURE_UNJOINED;
    *graph = new CUgraph_st(*capture.graph);
    return CUDA_SUCCESS;
  });
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec* instance, CUgraph graph,
                                     unsigned long long /*flags*/) {
  return in_context([&] {
    *instance = new CUgraphExec_st{{graph->in_order(false), graph->in_order(true)}};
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
    for (const CUgraph_st::Turn& turn : instance->orders[++graph_launches % 2]) {
      enqueue(stream, [turn] {
        unordered_launches = turn.unordered;
        return turn.task();
      });
    }
    return CUDA_SUCCESS;
  });
}
// NOLINTEND(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)

#pragma GCC visibility pop
