#pragma once

#include <array>

#include "backends/cpu/packed_adapter.h"
#include "backends/cpu/scratch.h"

namespace isoline::backends::cpu {

// Which rows of a step have which adapter.
class AdaptedRows {
 public:
  // Consecutive rows with one adapter, or with none.
  struct Stretch {
    size_t first;
    size_t count;
    const PackedAdapter* adapter;
  };

  // A token is a row for each of its experts.
  AdaptedRows(size_t most_rows, Encoding operands)
      : reduced_{.encoding = operands, .most_rows = most_rows} {}

  void prepare(const Step& step);

  // The stretches cover all rows. There are none if no row of the step has an adapter.
  const std::vector<Stretch>& stretches(graph::Axis axis) const {
    return stretches_[static_cast<size_t>(axis)];
  }
  const PackedAdapter* adapter_of(graph::Axis axis, size_t row) const;
  // Null if the row's adapter, if it has one, leaves the node alone.
  const PackedDelta* delta_of(graph::Axis axis, size_t row, graph::ValueId node) const {
    const PackedAdapter* adapter = adapter_of(axis, row);
    return adapter != nullptr ? adapter->delta(node) : nullptr;
  }

  // Room for each row's inputs, once a fused op has reduced them to its adapter's ranks.
  const Activation& reduced() const { return reduced_; }

  // Multiplies some rows by one panel of the down projections and their scales, into reduced().
  void shrink(const PackedShrink& shrink, const PanelTask& task) const;
  // Adds one panel of a delta's up projection to some rows' sums, and applies its gains.
  void expand(const PackedDelta& delta, const PanelTask& task) const;

 private:
  std::array<std::vector<Stretch>, 2> stretches_;  // By axis.
  Scratch memory_{1};
  Activation reduced_;
};

}  // namespace isoline::backends::cpu
