#pragma once

#include <unordered_map>

#include "backends/cpu/packed_matrix.h"
#include "base/memory.h"

namespace isoline::backends::cpu {

// What an adapter does to one node. Vectors over channels are padded to whole panels.
struct PackedDelta {
  const PackedMatrix* weight = nullptr;
  std::vector<float> norm_weight;
  std::vector<float> bias;
  const PackedMatrix* up = nullptr;
  size_t first_direction = 0;  // Where its rank begins in the group's reduced inputs.
  std::vector<float> gains;
};

// The down projections of one group of nodes, side by side, so that small ranks share a panel.
struct PackedShrink {
  const PackedMatrix* down = nullptr;
  std::vector<float> scales;
};

class PackedAdapter final : public LoadedAdapter {
 public:
  PackedAdapter(const graph::Adapter& adapter, const std::vector<graph::Group>& groups,
                const Precision& precision);

  // Each is null if there is none. A node is known by its output, and a group by its first node.
  // Each expert has groups of its own.
  const PackedDelta* delta(graph::ValueId node) const { return find(deltas_, node); }
  const PackedShrink* shrink(graph::ValueId group) const { return find(shrinks_, group); }
  size_t widest_shrink() const { return widest_shrink_; }

 private:
  template <typename T>
  static const T* find(const std::unordered_map<graph::ValueId, T>& entries, graph::ValueId id) {
    const auto found = entries.find(id);
    return found != entries.end() ? &found->second : nullptr;
  }

  struct Pending {
    graph::Weight weight;
    PackedMatrix* matrix;
  };

  void add_group(const graph::Adapter& adapter, const std::vector<const graph::Node*>& nodes);
  const PackedMatrix* add_matrix(const graph::Weight& weight, DType stored);

  Precision precision_;
  std::vector<Pending> pending_;
  std::vector<std::unique_ptr<PackedMatrix>> matrices_;
  PageBuffer memory_;
  std::unordered_map<graph::ValueId, PackedDelta> deltas_;
  std::unordered_map<graph::ValueId, PackedShrink> shrinks_;
  size_t widest_shrink_ = 0;
};

}  // namespace isoline::backends::cpu
