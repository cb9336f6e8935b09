#include "backends/cuda/gpu.h"

#include <array>
#include <bit>

#include "base/environment.h"
#include "base/memory.h"

extern "C" const unsigned char isoline_fatbin[];  // NOLINT(readability-identifier-naming)

namespace isoline::backends::cuda {
namespace {

void check(CUresult result, std::string_view action) {
  if (result != CUDA_SUCCESS) fail("cannot {}: {}", action, Driver::get().describe(result));
}

}  // namespace

size_t Gpu::count() {
  const CUresult started = Driver::get().cuInit(0);
  if (started == CUDA_ERROR_NO_DEVICE) {
    const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");
    if (visible == nullptr) fail("NVIDIA's driver finds no GPU");
    fail("CUDA_VISIBLE_DEVICES is '{}', which leaves no GPU visible", visible);
  }
  check(started, "start NVIDIA's driver");
  int visible = 0;
  check(Driver::get().cuDeviceGetCount(&visible), "count the GPUs");
  return visible;
}

Gpu& Gpu::get(size_t index) {
  static std::mutex mutex;
  static std::map<size_t, Gpu> all;
  const std::lock_guard lock(mutex);
  return all.try_emplace(index, index).first->second;
}

Gpu::Gpu(size_t index) {
  constexpr int kOldestArchitecture = 8;
  if (index >= count()) fail("there is no GPU {}", index);
  CUdevice device = 0;
  check(driver_.cuDeviceGet(&device, static_cast<int>(index)), "find a GPU");
  std::array<char, 256> name{};
  check(driver_.cuDeviceGetName(name.data(), name.size(), device), "name the GPU");
  name_ = name.data();
  const auto attribute = [&](CUdevice_attribute which) {
    int value = 0;
    check(driver_.cuDeviceGetAttribute(&value, which, device), "query the GPU");
    return value;
  };
  const int major = attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR);
  const int minor = attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
  if (major < kOldestArchitecture) {
    fail(
        "the {} has compute capability {}.{}, and isoline needs 8.0 (Ampere) or later; use "
        "--device cpu",
        name_, major, minor);
  }
  shape_.architecture = 10 * major + minor;
  shape_.multiprocessors = attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
  shares_host_memory_ = attribute(CU_DEVICE_ATTRIBUTE_INTEGRATED) != 0;
  // Others run code that was compiled for sm_80, which cannot wait for the kernel before it.
  overlaps_kernels_ =
      (shape_.architecture == 90 || major == 12) && environment({"ISOLINE_CUDA_OVERLAP"}) != "0";
  check(driver_.cuDevicePrimaryCtxRetain(&context_, device), "open the " + name_);
  check(driver().cuModuleLoadData(&module_, isoline_fatbin), "load the kernels for the " + name_);
}

const Driver& Gpu::driver() const {
  driver_.cuCtxSetCurrent(context_);  // If it fails, so does the call that follows.
  return driver_;
}

// If this is refused, the driver takes copies through the host.
void Gpu::connect_to(const Gpu& other) const {
  driver().cuCtxEnablePeerAccess(other.context_, 0);
  other.driver().cuCtxEnablePeerAccess(context_, 0);
}

DeviceMemory Gpu::memory() const {
  DeviceMemory memory{.gpu = name_};
  check(driver().cuMemGetInfo(&memory.free, &memory.total), "query the GPU's memory");
  return memory;
}

Buffer Gpu::allocate(size_t bytes) const {
  CUdeviceptr address = 0;
  const CUresult result = driver().cuMemAlloc(&address, std::max<size_t>(bytes, 1));
  if (result == CUDA_ERROR_OUT_OF_MEMORY) {
    fail("the {} has no room for another {}; lower --gpu-memory-utilization", name_,
         format_bytes(bytes));
  }
  check(result, "allocate the GPU's memory");
  // NOLINTNEXTLINE(performance-no-int-to-ptr): only kernels follow it.
  return {reinterpret_cast<std::byte*>(address),
          [this](std::byte* data) { driver().cuMemFree(address_of(data)); }};
}

Buffer Gpu::allocate_pinned(size_t bytes) const {
  void* memory = nullptr;
  check(driver().cuMemAllocHost(&memory, std::max<size_t>(bytes, 1)), "pin the host's memory");
  return {static_cast<std::byte*>(memory),
          [this](std::byte* data) { driver().cuMemFreeHost(data); }};
}

CUfunction Gpu::kernel(const std::string& name, size_t shared_bytes) {
  const std::lock_guard lock(mutex_);
  Kernel& kernel = kernels_[name];
  if (kernel.function == nullptr) {
    check(driver().cuModuleGetFunction(&kernel.function, module_, name.c_str()),
          "find the kernel " + name);
    // Kernels that divide an SM's memory otherwise between L1 and shared memory cannot overlap
    // there.
    if (overlaps_kernels_) {
      check(driver_.cuFuncSetAttribute(kernel.function,
                                       CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT,
                                       CU_SHAREDMEM_CARVEOUT_MAX_SHARED),
            "give shared memory to " + name);
    }
  }
  if (shared_bytes > kernel.most_shared_bytes) {
    check(driver().cuFuncSetAttribute(kernel.function,
                                      CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                                      static_cast<int>(shared_bytes)),
          "give shared memory to " + name);
    kernel.most_shared_bytes = shared_bytes;
  }
  return kernel.function;
}

kernels::TensorMap Gpu::tensor_map(std::byte* matrix, size_t stride, Box whole, Box box) const {
  const std::array<cuuint64_t, 2> sizes{whole.bytes, whole.rows};
  const std::array<cuuint32_t, 2> box_sizes{static_cast<cuuint32_t>(box.bytes),
                                            static_cast<cuuint32_t>(box.rows)};
  const std::array<cuuint32_t, 2> steps{1, 1};
  const cuuint64_t row_stride = stride;
  const bool swizzles = box.bytes == kRowBytes;
  CUtensorMap map;
  check(driver().cuTensorMapEncodeTiled(
            &map, CU_TENSOR_MAP_DATA_TYPE_UINT8, 2, matrix, sizes.data(), &row_stride,
            box_sizes.data(), steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE,
            swizzles ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_NONE,
            swizzles ? CU_TENSOR_MAP_L2_PROMOTION_L2_256B : CU_TENSOR_MAP_L2_PROMOTION_NONE,
            CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
        "describe a matrix to the GPU");
  return std::bit_cast<kernels::TensorMap>(map);
}

}  // namespace isoline::backends::cuda
