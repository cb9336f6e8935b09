#include "backends/cuda/device.h"

#include "backends/cuda/backend.h"
#include "backends/cuda/probes.h"
#include "backends/cuda/program.h"
#include "base/environment.h"
#include "base/strings.h"

namespace isoline::backends::cuda {
namespace {

class CudaDevice final : public Device {
 public:
  explicit CudaDevice(bool is_portable) : settings_{.is_portable = is_portable} {}

  DeviceTraits traits() const override {
    return {.name = "cuda", .step_tokens = 4096, .memory_share = 0.9, .overlaps_steps = true};
  }

  Rounding rounding(const BackendOptions& options) const override {
    return Precision(options, settings_.is_portable).rounding;
  }

  Footprint footprint(const graph::Graph& graph, const BackendOptions& options) const override {
    return cuda::footprint(graph, options, settings_.is_portable);
  }

  void open(const DeviceUse& use) override {
    if (use.all_ranks > 1) refuse("several ranks");
    const Stream stream(Gpu::get());
    settings_.on_fault = use.on_fault;
    settings_.uses_graphs = environment({"ISOLINE_CUDA_GRAPHS"}) != "0";
    if (const std::optional<std::string> tile = environment({"ISOLINE_CUDA_TILE"})) {
      settings_.variant = parse_number<uint32_t>(*tile);
      if (!settings_.variant) fail("ISOLINE_CUDA_TILE must be a number, not '{}'", *tile);
    }
    if (settings_.is_portable) return;
    const TensorCoreClass* cores = probe_tensor_cores(stream);
    if (cores == nullptr) {
      fail(
          "the tensor cores of the {} round in a way that isoline does not know; --numerics "
          "portable does not depend on that",
          stream.gpu().name());
    }
    settings_.arithmetic = cores->name;
  }

  // The driver takes more later: for kernels, for graphs, and to round allocations up.
  std::optional<DeviceMemory> memory() const override {
    DeviceMemory memory = Gpu::get().memory();
    memory.free -= std::min(memory.free, memory.total / 32);
    return memory;
  }

  std::unique_ptr<Backend> make_backend(const graph::Graph& graph, const BackendOptions& options,
                                        ThreadPool& pool, collective::Link* /*link*/) override {
    return cuda::make_backend(graph, options, settings_, pool);
  }

 private:
  Settings settings_;
};

}  // namespace

std::shared_ptr<Device> make_device(bool is_portable) {
  return std::make_shared<CudaDevice>(is_portable);
}

}  // namespace isoline::backends::cuda
