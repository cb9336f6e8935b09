#include "backends/cuda/device.h"

#include <algorithm>

#include "backends/cuda/backend.h"
#include "backends/cuda/precision.h"
#include "backends/cuda/probes.h"
#include "base/environment.h"
#include "base/machine.h"
#include "base/strings.h"
#include "collective/link.h"

namespace isoline::backends::cuda {
namespace {

class CudaDevice final : public Device {
 public:
  explicit CudaDevice(bool is_portable) : settings_{.is_portable = is_portable} {}

  DeviceTraits traits() const override {
    return {.name = "cuda",
            .shard_unit = kStripChannels,
            .step_tokens = 4096,
            .memory_share = 0.9,
            .overlaps_steps = true};
  }

  Rounding rounding(const BackendOptions& options) const override {
    Precision precision(options, settings_.is_portable);
    if (precision.uses_mma) precision.rounding.arithmetic = settings_.arithmetic;
    return precision.rounding;
  }

  Footprint footprint(const graph::Graph& graph, const BackendOptions& options) const override {
    return cuda::footprint(graph, options, settings_.is_portable);
  }

  // A machine's ranks take its GPUs in turn, and share them if there are too few.
  void open(const DeviceUse& use) override {
    settings_.on_fault = use.on_fault;
    settings_.has_failed = use.has_failed;
    settings_.uses_wgmma = environment({"ISOLINE_CUDA_WGMMA"}) != "0";
    settings_.uses_graphs = environment({"ISOLINE_CUDA_GRAPHS"}) != "0";
    settings_.uses_side_stream = environment({"ISOLINE_CUDA_OVERLAP"}) != "0";
    if (const std::optional<std::string> tile = environment({"ISOLINE_CUDA_TILE"})) {
      settings_.variant = parse_number<uint32_t>(*tile);
      if (!settings_.variant) fail("ISOLINE_CUDA_TILE must be a number, not '{}'", *tile);
    }
    const size_t visible = Gpu::count();
    sharers_ = ceil_div(use.processes, visible);
    // Replicas take whole sets of GPUs, so those that share one have the same shard on it.
    const size_t sets = std::max<size_t>(visible / use.own_ranks, 1);
    const size_t first = use.process + use.replica % sets * use.own_ranks;
    replicas_ = ceil_div(use.replicas, sets);
    settings_.shared_weights = use.shared_weights;
    if (use.own_ranks < use.all_ranks) {
      // NCCL refuses two ranks on one GPU.
      const bool may_use_nccl = sharers_ == 1 && environment({"ISOLINE_CUDA_NCCL"}) != "0";
      settings_.transport = may_use_nccl ? Transport::kNccl : Transport::kHosts;
    }
    for (size_t i = 0; i < std::min(use.own_ranks, visible); ++i) {
      Gpu& gpu = Gpu::get((first + i) % visible);
      if (!settings_.is_portable) probe(gpu);
      for (const Gpu* other : gpus_) gpu.connect_to(*other);
      gpus_.push_back(&gpu);
    }
  }

  std::optional<DeviceMemory> memory() const override {
    DeviceMemory least{.total = SIZE_MAX, .free = SIZE_MAX, .gpu = gpus_[0]->name()};
    for (const Gpu* gpu : gpus_) {
      DeviceMemory own = gpu->memory();
      // With unified memory the driver counts the page cache as taken.
      if (gpu->shares_host_memory()) own.free = std::min(own.total, available_memory());
      // The driver takes more later: for kernels, for graphs, and to round allocations up.
      least.free = std::min(least.free, own.free - std::min(own.free, own.total / 32));
      least.total = std::min(least.total, own.total);
      least.is_the_hosts |= gpu->shares_host_memory();
    }
    least.devices = gpus_.size();
    least.replicas = replicas_;
    least.total = least.total / sharers_ * gpus_.size();
    least.free = least.free / sharers_ * gpus_.size();
    return least;
  }

  std::unique_ptr<Backend> make_backend(const graph::Graph& graph, const BackendOptions& options,
                                        ThreadPool& pool, collective::Link* link) override {
    Gpu& gpu = *gpus_[link != nullptr ? link->rank() % gpus_.size() : 0];
    return cuda::make_backend(graph, options, settings_, pool, gpu, link);
  }

 private:
  void probe(Gpu& gpu) {
    const TensorCoreClass* cores = probe_tensor_cores(Stream(gpu));
    if (cores == nullptr || (!gpus_.empty() && settings_.arithmetic != cores->name)) {
      fail("the tensor cores of the {} round {}; --numerics portable does not depend on that",
           gpu.name(),
           cores == nullptr ? "in a way that isoline does not know"
                            : "otherwise than those of the " + gpus_[0]->name());
    }
    settings_.arithmetic = cores->name;
  }

  Settings settings_;
  std::vector<Gpu*> gpus_;
  size_t sharers_ = 1;   // Processes on each.
  size_t replicas_ = 1;  // Of this process, on each.
};

}  // namespace

std::shared_ptr<Device> make_device(bool is_portable) {
  return std::make_shared<CudaDevice>(is_portable);
}

}  // namespace isoline::backends::cuda
