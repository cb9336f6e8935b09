#pragma once

#include "base/machine.h"
#include "graph/division.h"
#include "loading/options.h"

namespace isoline::loading {

// The part of a model that one process holds.
struct ShardPlacement {
  // All the ranks that the options ask for, or else this many to a stage.
  static ShardPlacement whole(const Options& options, size_t tensor = 1) {
    const std::shared_ptr<backends::Device> device = make_device(options.device);
    if (!device->traits().is_sharded) return {device};
    const graph::Layout layout{options.parallel.tensor.value_or(tensor), options.parallel.pipeline,
                               device->traits().shard_unit};
    return {device, layout, {0, layout.ranks()}};
  }

  // To learn the device's memory, before the ranks have started.
  void open_early() {
    device->open({.all_ranks = layout.ranks(), .own_ranks = ranks.count, .process = ranks.first});
    devices = device->memory();
  }

  // An encoder runs before the first stage, on the same ranks.
  graph::Layout encoder_layout() const { return {layout.tensor, 1, layout.unit}; }
  bool is_whole() const { return ranks.count == layout.ranks(); }
  size_t device_count() const { return devices ? devices->devices : 1; }
  // With isoline's own kernels, and memory that nothing on the host needs.
  bool has_own_gpus() const { return devices && !devices->gpu.empty() && !devices->is_the_hosts; }
  size_t available_memory() const {
    return devices ? devices->free : isoline::available_memory() / neighbours;
  }

  std::shared_ptr<backends::Device> device;
  graph::Layout layout;
  Range ranks{0, 1};
  // Processes, or copies of the weights, that share this machine's memory; itself included.
  size_t neighbours = 1;
  std::optional<backends::DeviceMemory> devices;  // Their memory, before anything was loaded.
  size_t replicas = 1;  // That share the available memory, and one copy of the weights.
};

}  // namespace isoline::loading
