#pragma once

#include <vector>

#include "base/json_fields.h"
#include "models/blocks/network.h"

namespace isoline::models {

// Gated DeltaNet, in place of attention: a short convolution, and then a recurrence whose state
// does not grow with the sequence.
struct DeltaNet {
  static constexpr size_t kMaxHeadSize = 1024;
  static constexpr size_t kMaxHeads = 1024;
  static constexpr size_t kMaxTaps = 16;

  DeltaNet(const JsonFields& config, size_t layers);

  ValueId operator()(Network& network, const std::string& name, ValueId x) const;

  size_t key_heads;
  size_t value_heads;
  size_t key_size;
  size_t value_size;
  size_t taps;
  // Two projections, whose rows go key head by key head, in place of four.
  bool interleaved = false;
  ActivationFn gate = ActivationFn::kSilu;  // Of its output.
  std::vector<bool> in_layer;
};

}  // namespace isoline::models
