#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <string>

#include "backends/cuda/driver.h"
#include "backends/cuda/tile_choice.h"
#include "backends/interface/device.h"

namespace isoline::backends::cuda {

using Buffer = std::unique_ptr<std::byte, std::function<void(std::byte*)>>;

// A GPU, with isoline's kernels loaded. Any thread may use it.
class Gpu {
 public:
  // Of those that are visible. Both fail, with the cause and the way out, if none can be used.
  static size_t count();
  static Gpu& get(size_t index = 0);
  explicit Gpu(size_t index);

  // The driver, with this GPU current on the calling thread.
  const Driver& driver() const;
  const std::string& name() const { return name_; }
  const GpuShape& shape() const { return shape_; }
  CUcontext context() const { return context_; }
  DeviceMemory memory() const;
  bool shares_host_memory() const { return shares_host_memory_; }
  // Whether a kernel may start before the one before it has ended.
  bool overlaps_kernels() const { return overlaps_kernels_; }
  bool has_wgmma() const { return shape_.architecture == 90; }
  // Lets copies between the two go directly, where the hardware allows it.
  void connect_to(const Gpu& other) const;

  // Freeing either kind does not wait for the work that uses it.
  Buffer allocate(size_t bytes) const;
  Buffer allocate_pinned(size_t bytes) const;  // On the host.
  CUfunction kernel(const std::string& name, size_t shared_bytes);

  struct Box {
    size_t bytes;  // Of a row.
    size_t rows;
  };
  // Boxes that are 128 bytes wide are swizzled as they are copied.
  kernels::TensorMap tensor_map(std::byte* matrix, size_t stride, Box whole, Box box) const;

 private:
  struct Kernel {
    CUfunction function = nullptr;
    size_t most_shared_bytes = size_t{48} << 10U;  // What it may have without asking.
  };

  const Driver& driver_ = Driver::get();
  std::string name_;
  GpuShape shape_;
  bool shares_host_memory_ = false;
  bool overlaps_kernels_ = false;
  CUcontext context_ = nullptr;
  CUmodule module_ = nullptr;
  std::mutex mutex_;
  std::map<std::string, Kernel> kernels_;
};

inline CUdeviceptr address_of(const void* pointer) {
  return reinterpret_cast<CUdeviceptr>(pointer);
}

}  // namespace isoline::backends::cuda
