#pragma once

#include "backends/cpu/fused_op.h"

namespace isoline::backends::cpu {

// The first half of the adapters of one group of linears: each adapted row's input, times its
// adapter's down projections and scales.
class LoraShrink {
 public:
  LoraShrink(const Activation& x, graph::ValueId group, Resources& resources);

  void prepare();

 private:
  struct Task {
    const PackedShrink* shrink;
    size_t panel;
    size_t first_row;
    size_t rows;
  };

  Activation x_;
  graph::ValueId group_;
  Resources& resources_;
  std::vector<Task> tasks_;
};

}  // namespace isoline::backends::cpu
