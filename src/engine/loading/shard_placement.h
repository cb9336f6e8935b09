#pragma once

#include "backends/cpu/kernels/kernels.h"
#include "backends/pjrt/device/client.h"
#include "base/machine.h"
#include "engine/options.h"
#include "graph/division.h"

namespace isoline::engine {

// The part of a model that one process holds.
struct ShardPlacement {
  // All the ranks that the options ask for, or else this many to a stage.
  static ShardPlacement whole(const Options& options, size_t tensor = 1) {
    if (options.device == Device::kReference) return {};
    const graph::Layout layout{options.parallel.tensor.value_or(tensor), options.parallel.pipeline,
                               backends::cpu::kPanelWidth};
    return {layout, {0, layout.ranks()}};
  }

  // A tower runs before the first stage, on the same ranks.
  graph::Layout tower_layout() const { return {layout.tensor, 1, layout.unit}; }
  bool is_whole() const { return ranks.count == layout.ranks(); }
  size_t available_memory() const {
    return devices ? devices->free : isoline::available_memory() / neighbours;
  }

  graph::Layout layout;
  Range ranks{0, 1};
  size_t neighbours = 1;  // Processes that share this machine's memory, itself included.
  // Of all its ranks together, where they have memory of their own.
  std::optional<backends::pjrt::DeviceMemory> devices;
};

}  // namespace isoline::engine
