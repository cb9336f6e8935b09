#include "backends/pjrt/device.h"

#include <fmt/format.h>

#include "backends/pjrt/backend.h"
#include "backends/pjrt/device/vendors.h"

namespace isoline::backends::pjrt {
namespace {

class PjrtDevice final : public Device {
 public:
  explicit PjrtDevice(PluginSettings settings) : settings_(std::move(settings)) {}

  DeviceTraits traits() const override {
    const std::vector<size_t>& patches = settings_.buckets.patches;
    return {.name = "pjrt",
            .keeps_bits = false,
            .shard_unit = 64,
            .has_static_shapes = true,
            .largest_image = patches.empty() ? SIZE_MAX : std::ranges::max(patches)};
  }

  Rounding rounding(const BackendOptions& options) const override {
    return rounding_of({options.dtype, options.cache});
  }

  Footprint footprint(const graph::Graph& graph, const BackendOptions& options) const override {
    return pjrt::footprint(graph, with_buckets(options));
  }

  void open(const DeviceUse& use) override {
    constexpr double kUsualShare = 0.9;  // Left to itself, XLA would take three quarters.
    ClientOptions options{use.own_ranks};
    if (settings_.vendor == "neuron")
      reserve_neuron_cores(use.process, use.processes, use.own_ranks);
    if (settings_.vendor == "cuda") {
      options.memory_fraction = static_cast<float>(use.memory_share.value_or(kUsualShare));
    }
    const std::string& plugin = settings_.plugin.value();
    accelerator_ = std::make_unique<Accelerator>(plugin, options, settings_.cache);
    const Client& client = accelerator_->client();
    if (client.devices() < use.own_ranks) {
      fail("{} ranks need a device each, and {} has {}", use.own_ranks, plugin, client.devices());
    }
    has_all_ranks_ = use.own_ranks == use.all_ranks;
    first_device_ = use.process % client.devices();
    for (size_t device = first_device_; device < first_device_ + use.own_ranks; ++device) {
      const std::optional<DeviceMemory> own = client.memory(device);
      if (!own || (memory_ && memory_->free < use.own_ranks * own->free)) continue;
      memory_ = {use.own_ranks * own->total, use.own_ranks * own->free};
    }
  }

  std::optional<DeviceMemory> memory() const override { return memory_; }

  std::unique_ptr<Backend> make_backend(const graph::Graph& graph, const BackendOptions& options,
                                        ThreadPool& /*pool*/, collective::Link* link) override {
    const bool shares_process = link != nullptr && has_all_ranks_;
    return pjrt::make_backend(
        graph, with_buckets(options),
        {*accelerator_, shares_process ? link->rank() : first_device_, link, shares_process});
  }

  std::string identity() const override { return accelerator_->identity(); }

  std::string settings() const override {
    const auto& [enabled, prefill, contexts, patches, batch, patches_enabled] = settings_.buckets;
    return fmt::format("{} [{}] [{}] {} {} [{}]", enabled, fmt::join(prefill, " "),
                       fmt::join(contexts, " "), batch.value_or(0), patches_enabled,
                       fmt::join(patches, " "));
  }

  void offer_programs(const std::filesystem::path& folder) override {
    accelerator_->also_look_in(folder);
  }

  std::map<std::string, std::string> export_programs() const override {
    return accelerator_->export_files();
  }

  std::optional<std::string> describe_programs() const override {
    const auto [compiled, cached] = accelerator_->counts();
    return fmt::format("{} compiled and {} found, for plug-in {}", compiled, cached, identity());
  }

 private:
  Options with_buckets(const BackendOptions& options) const {
    Capacity prefill = options.capacity;
    prefill.tokens = std::min(prefill.tokens, options.max_prefill);
    const Buckets buckets = options.is_encoder
                                ? Buckets::for_encoder(settings_.buckets, options.capacity)
                                : Buckets::for_text(settings_.buckets, prefill,
                                                    options.max_sequences, options.max_length);
    return {options.dtype, options.cache, options.capacity, buckets, options.adapter_rank};
  }

  PluginSettings settings_;
  std::unique_ptr<Accelerator> accelerator_;
  bool has_all_ranks_ = true;
  size_t first_device_ = 0;  // Under a launcher, the processes on one machine take a device each.
  std::optional<DeviceMemory> memory_;
};

}  // namespace

std::shared_ptr<Device> make_device(PluginSettings settings) {
  return std::make_shared<PjrtDevice>(std::move(settings));
}

}  // namespace isoline::backends::pjrt
