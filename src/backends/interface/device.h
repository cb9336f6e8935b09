#pragma once

#include <filesystem>
#include <map>
#include <memory>

#include "backends/interface/backend.h"
#include "backends/interface/shared_weights.h"
#include "base/thread_pool.h"

namespace isoline::collective {
class Link;
}

namespace isoline::backends {

// What a backend is made for, on any device.
struct BackendOptions {
  DType dtype;
  Capacity capacity;
  std::optional<DType> cache;             // FP8 or int8, in place of `dtype`.
  std::optional<size_t> activation_bits;  // For integer weights.
  size_t adapter_rank = 0;                // The largest, or 0 without LoRA.
  size_t host_expert_layers = 0;          // So many first layers keep their experts on the CPU.
  size_t ranks = 1;                       // That have a shard of the graph.
  bool is_encoder = false;
  bool is_draft = false;

  // For a device that compiles static shapes.
  size_t max_sequences = 1;
  size_t max_length = 0;
  size_t max_prefill = SIZE_MAX;

  // Tells a replica's backends apart, for SharedWeights.
  std::string role(size_t rank) const {
    return fmt::format("{} {}", is_encoder ? "encoder" : (is_draft ? "draft" : "model"), rank);
  }
  bool keeps_on_host(const graph::Node& node) const {
    return !experts_of(node.op).empty() && node.layer.value_or(0) < host_expert_layers;
  }
};

struct DeviceMemory {
  size_t total;
  size_t free;
  std::string gpu;  // Its name, if isoline's own kernels run on it.
  // The ranks take so many in turn, each with an equal part of these bytes.
  size_t devices = 1;
  bool is_the_hosts = false;
  size_t replicas = 1;  // That share these bytes, and one copy of the weights.
};

struct DeviceTraits {
  std::string_view name;  // As --device has it.
  bool keeps_bits = true;
  bool is_sharded = true;           // Else the parallel degree has no effect.
  size_t shard_unit = 1;            // Ranks are given multiples of this many channels.
  bool uses_host_memory = false;    // NUMA nodes then matter, and a compiled model can be mapped.
  bool has_static_shapes = false;   // All layers then share one cache group.
  size_t largest_image = SIZE_MAX;  // In patches.

  // Defaults for --max-num-batched-tokens, --gpu-memory-utilization and --async-scheduling.
  size_t step_tokens = 512;
  std::optional<double> memory_share;
  bool overlaps_steps = false;
};

// How one process means to use a device.
struct DeviceUse {
  size_t all_ranks = 1;
  size_t own_ranks = 1;
  size_t process = 0;  // Among the `processes` that a launcher has put on this machine.
  size_t processes = 1;
  std::optional<double> memory_share;
  // Is told, on any thread, of a fault after which no step can succeed.
  std::function<void(const std::string&)> on_fault;
  std::function<bool()> has_failed;  // Whether any rank has. Any thread may ask.
  size_t replica = 0;                // Among this process's `replicas`.
  size_t replicas = 1;
  std::shared_ptr<SharedWeights> shared_weights;  // May be null.
};

// A kind of hardware, which makes backends. The engine knows devices only as this.
class Device {
 public:
  Device() = default;
  Device(const Device&) = delete;
  Device& operator=(const Device&) = delete;
  virtual ~Device() = default;

  virtual DeviceTraits traits() const = 0;
  virtual Rounding rounding(const BackendOptions& options) const = 0;
  // Needs no hardware, and does not depend on capacity.blocks. Fails, naming the op, if the device
  // cannot run the graph.
  virtual Footprint footprint(const graph::Graph& graph, const BackendOptions& options) const = 0;

  // Takes hold of the hardware, or fails with the cause and the way out. The rest needs this first.
  virtual void open(const DeviceUse& /*use*/) {}
  // Of all this process's ranks together, unless they use the host's.
  virtual std::optional<DeviceMemory> memory() const { return std::nullopt; }
  // Loads the weights. `link` leads to the other ranks, if the graph is a shard.
  virtual std::unique_ptr<Backend> make_backend(const graph::Graph& graph,
                                                const BackendOptions& options, ThreadPool& pool,
                                                collective::Link* link) = 0;

  // A line for the log, about a flag that would be faster on this hardware.
  virtual std::optional<std::string> advice(const BackendOptions& /*options*/) const {
    return std::nullopt;
  }

  // What changes the bits, beside Rounding. It enters the fingerprint.
  virtual std::string identity() const { return ""; }
  // What else the processes of one model must agree on.
  virtual std::string settings() const { return ""; }

  // For a device that compiles programs: where else to find them, all of them as files, and a line
  // for the log.
  virtual void offer_programs(const std::filesystem::path& /*folder*/) {}
  virtual std::map<std::string, std::string> export_programs() const { return {}; }
  virtual std::optional<std::string> describe_programs() const { return std::nullopt; }

  // How many of these matrices a device that uses host memory cannot take as they are packed.
  virtual size_t count_repacked(std::span<const graph::Weight> matrices,
                                const BackendOptions& /*options*/) const {
    return matrices.size();
  }
};

}  // namespace isoline::backends
