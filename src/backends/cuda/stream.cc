#include "backends/cuda/stream.h"

#include <array>
#include <bit>

namespace isoline::backends::cuda {

Stream::Stream(Gpu& gpu, std::function<void(const std::string&)> on_fault)
    : gpu_(gpu), on_fault_(std::move(on_fault)) {
  check(gpu_.driver().cuStreamCreate(&stream_, CU_STREAM_NON_BLOCKING));
}

Stream::~Stream() { gpu_.driver().cuStreamDestroy(stream_); }

void Stream::report_fault(const std::string& message) const {
  if (on_fault_) on_fault_(message);
}

void Stream::check(CUresult result) const {
  if (result == CUDA_SUCCESS) return;
  const std::string message =
      fmt::format("the {} has failed: {}", gpu_.name(), gpu_.driver().describe(result));
  report_fault(message);
  throw Error(message);
}

void Stream::launch_with(const std::string& kernel, const LaunchShape& shape, void* args) const {
  if (shape.grid_x == 0 || shape.grid_y == 0) return;
  const auto narrow = [](size_t count) { return static_cast<unsigned>(count); };
  std::array<CUlaunchAttribute, 2> attributes{};
  unsigned count = 0;
  if (gpu_.overlaps_kernels()) {
    attributes[count].id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
    attributes[count++].value.programmaticStreamSerializationAllowed = 1;
  }
  if (shape.cluster > 1) {
    attributes[count].id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
    attributes[count++].value.clusterDim = {narrow(shape.cluster), 1, 1};
  }
  const CUlaunchConfig config{.gridDimX = narrow(shape.grid_x),
                              .gridDimY = narrow(shape.grid_y),
                              .gridDimZ = 1,
                              .blockDimX = narrow(shape.threads),
                              .blockDimY = 1,
                              .blockDimZ = 1,
                              .sharedMemBytes = narrow(shape.shared_bytes),
                              .hStream = stream_,
                              .attrs = attributes.data(),
                              .numAttrs = count};
  CUfunction function = gpu_.kernel(kernel, shape.shared_bytes);
  check(gpu_.driver().cuLaunchKernelEx(&config, function, &args, nullptr));
}

void Stream::upload(std::byte* to, std::span<const std::byte> from) const {
  if (from.empty()) return;
  check(gpu_.driver().cuMemcpyHtoDAsync(address_of(to), from.data(), from.size(), stream_));
}

void Stream::download(std::span<std::byte> to, const std::byte* from) const {
  if (to.empty()) return;
  check(gpu_.driver().cuMemcpyDtoHAsync(to.data(), address_of(from), to.size(), stream_));
}

void Stream::copy_from(const Gpu& source, std::byte* to, const std::byte* from,
                       size_t bytes) const {
  if (bytes == 0) return;
  check(gpu_.driver().cuMemcpyPeerAsync(address_of(to), gpu_.context(), address_of(from),
                                        source.context(), bytes, stream_));
}

Graph Stream::capture(const std::function<void()>& work) const {
  const Driver& driver = gpu_.driver();
  CUgraph nodes = nullptr;
  check(driver.cuStreamBeginCapture(stream_, CU_STREAM_CAPTURE_MODE_RELAXED));
  try {
    work();
  } catch (...) {
    if (driver.cuStreamEndCapture(stream_, &nodes) == CUDA_SUCCESS) driver.cuGraphDestroy(nodes);
    throw;
  }
  check(driver.cuStreamEndCapture(stream_, &nodes));
  CUgraphExec graph = nullptr;
  const CUresult result = driver.cuGraphInstantiateWithFlags(&graph, nodes, 0);
  driver.cuGraphDestroy(nodes);
  check(result);
  return {graph, [&gpu = gpu_](CUgraphExec gone) { gpu.driver().cuGraphExecDestroy(gone); }};
}

void Stream::launch(const Graph& graph) const {
  check(gpu_.driver().cuGraphLaunch(graph.get(), stream_));
}

Event Stream::make_event() const {
  CUevent event = nullptr;
  check(gpu_.driver().cuEventCreate(&event, CU_EVENT_DISABLE_TIMING));
  return {event, [&gpu = gpu_](CUevent gone) { gpu.driver().cuEventDestroy(gone); }};
}

void Stream::record(const Event& event) const {
  check(gpu_.driver().cuEventRecord(event.get(), stream_));
}

void Stream::follow(CUevent event) const {
  check(gpu_.driver().cuStreamWaitEvent(stream_, event, 0));
}

void Stream::wait(const Event& event) const {
  check(gpu_.driver().cuEventSynchronize(event.get()));
}

void Stream::wait() const { check(gpu_.driver().cuStreamSynchronize(stream_)); }

void Stream::drain() const noexcept { gpu_.driver().cuStreamSynchronize(stream_); }

std::byte* GrowingBuffer::reserve(size_t bytes) {
  constexpr size_t kLeastBytes = 4096;
  if (buffer_ && bytes <= bytes_) return data();
  stream_.wait();
  buffer_.reset();
  bytes_ = std::bit_ceil(std::max(bytes, kLeastBytes));
  const Gpu& gpu = stream_.gpu();
  buffer_ = place_ == Place::kDevice ? gpu.allocate(bytes_) : gpu.allocate_pinned(bytes_);
  return data();
}

}  // namespace isoline::backends::cuda
