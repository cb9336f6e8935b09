#pragma once

#include <functional>
#include <span>

#include "backends/cuda/gpu.h"

namespace isoline::backends::cuda {

struct LaunchShape {
  size_t grid_x = 1;
  size_t grid_y = 1;
  size_t threads = 32;
  size_t shared_bytes = 0;
  size_t cluster = 1;  // Blocks, along x.
};

using Event = std::shared_ptr<CUevent_st>;
using Graph = std::shared_ptr<CUgraphExec_st>;

// Work for the GPU, done in order. A call returns before its work is done, unless it says
// otherwise.
class Stream {
 public:
  // After a fault the driver fails every call for good. `on_fault` is told before this throws.
  explicit Stream(Gpu& gpu, std::function<void(const std::string&)> on_fault = {});
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;
  ~Stream();

  Gpu& gpu() const { return gpu_; }
  CUstream handle() const { return stream_; }
  void report_fault(const std::string& message) const;

  // An empty grid launches nothing.
  template <typename Args>
  void launch(const std::string& kernel, const LaunchShape& shape, const Args& args) const {
    launch_with(kernel, shape, const_cast<Args*>(&args));  // The driver only copies them.
  }

  // Pinned memory is read or written when the copy's turn comes. Any other may be reused as soon as
  // `upload` returns.
  void upload(std::byte* to, std::span<const std::byte> from) const;
  void download(std::span<std::byte> to, const std::byte* from) const;
  void copy_from(const Gpu& source, std::byte* to, const std::byte* from, size_t bytes) const;

  // Records, as a CUDA graph, what `work` launches.
  Graph capture(const std::function<void()>& work) const;
  void launch(const Graph& graph) const;

  Event make_event() const;
  void record(const Event& event) const;
  void follow(CUevent event) const;     // Later work waits for it, and the host does not.
  void wait(const Event& event) const;  // Returns at once if it has never been recorded.
  void wait() const;
  void drain() const noexcept;  // Before memory is freed.

 private:
  void launch_with(const std::string& kernel, const LaunchShape& shape, void* args) const;
  void check(CUresult result) const;

  Gpu& gpu_;
  std::function<void(const std::string&)> on_fault_;
  CUstream stream_ = nullptr;
};

// A buffer that grows to the largest size that has been asked for, losing its contents.
class GrowingBuffer {
 public:
  enum class Place : uint8_t { kDevice, kPinned };

  GrowingBuffer(const Stream& stream, Place place) : stream_(stream), place_(place) {}

  std::byte* reserve(size_t bytes);
  std::byte* data() const { return buffer_.get(); }

 private:
  const Stream& stream_;
  Place place_;
  Buffer buffer_;
  size_t bytes_ = 0;
};

}  // namespace isoline::backends::cuda
