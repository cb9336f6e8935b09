#include "backends/cpu/device.h"

#include <algorithm>

#include "backends/cpu/packed_weights.h"
#include "checkpoint/packing.h"

namespace isoline::backends::cpu {
namespace {

class CpuDevice final : public Device {
 public:
  explicit CpuDevice(bool is_native) : is_native_(is_native) {}

  DeviceTraits traits() const override {
    return {.name = "cpu", .shard_unit = kPanelWidth, .uses_host_memory = true};
  }

  Rounding rounding(const BackendOptions& options) const override {
    return Precision(cpu_options(options)).rounding();
  }

  Footprint footprint(const graph::Graph& graph, const BackendOptions& options) const override {
    return cpu::footprint(graph, cpu_options(options));
  }

  void open(const DeviceUse& use) override { shared_weights_ = use.shared_weights; }

  std::unique_ptr<Backend> make_backend(const graph::Graph& graph, const BackendOptions& options,
                                        ThreadPool& pool, collective::Link* link) override {
    Options own = cpu_options(options, link);
    own.shared_weights = shared_weights_.get();
    own.role = options.role(link != nullptr ? link->rank() : 0);
    pool.pin_workers();
    return cpu::make_backend(graph, own, pool);
  }

  size_t count_repacked(std::span<const graph::Weight> matrices,
                        const BackendOptions& options) const override {
    const Precision precision(cpu_options(options));
    return std::ranges::count_if(matrices, [&](const graph::Weight& matrix) {
      const checkpoint::Packing* packing = matrix.packing();
      return packing == nullptr ||
             *packing->layout != layout_of(matrix, precision.weights(matrix.dtype()));
    });
  }

  std::optional<std::string> advice(const BackendOptions& options) const override {
    if (is_native_ || !has_native_kernels(options)) return std::nullopt;
    return fmt::format(
        "with --numerics native, this CPU's AMX multiplies BF16 {:.1f} times as fast in a prefill, "
        "but gives other bits than other CPUs",
        measure_speedup(*native_kernels(), select_kernels()));
  }

 private:
  static bool has_native_kernels(const BackendOptions& options) {
    return options.dtype == DType::kBf16 && native_kernels() != nullptr;
  }

  Options cpu_options(const BackendOptions& options, collective::Link* link = nullptr) const {
    return {
        .dtype = options.dtype,
        .capacity = options.capacity,
        .kernels = is_native_ && has_native_kernels(options) ? *native_kernels() : select_kernels(),
        .cache = options.cache,
        .activation_bits = options.activation_bits,
        .link = link};
  }

  bool is_native_;
  std::shared_ptr<SharedWeights> shared_weights_;
};

}  // namespace

std::shared_ptr<Device> make_device(bool is_native) {
  return std::make_shared<CpuDevice>(is_native);
}

}  // namespace isoline::backends::cpu
