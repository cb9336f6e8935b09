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

// The first visible GPU, with isoline's kernels loaded. Any thread may use it.
class Gpu {
 public:
  // Fails, with the cause and the way out, if it cannot be used.
  static Gpu& get();

  // The driver, with this GPU current on the calling thread.
  const Driver& driver() const;
  const std::string& name() const { return name_; }
  const GpuShape& shape() const { return shape_; }
  DeviceMemory memory() const;

  // Freeing either kind does not wait for the work that uses it.
  Buffer allocate(size_t bytes) const;
  Buffer allocate_pinned(size_t bytes) const;  // On the host.
  CUfunction kernel(const std::string& name, size_t shared_bytes);

 private:
  Gpu();
  void check(CUresult result, std::string_view action) const;

  const Driver& driver_ = Driver::get();
  std::string name_;
  GpuShape shape_;
  CUcontext context_ = nullptr;
  CUmodule module_ = nullptr;
  std::mutex mutex_;
  std::map<std::string, CUfunction> kernels_;
};

inline CUdeviceptr address_of(const void* pointer) {
  return reinterpret_cast<CUdeviceptr>(pointer);
}

}  // namespace isoline::backends::cuda
