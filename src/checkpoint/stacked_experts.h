#pragma once

#include <optional>
#include <string>

#include "checkpoint/ledger.h"

namespace isoline::checkpoint {

struct ExpertShape {
  std::string module;  // Such as model.layers.3.mlp.experts.
  size_t count;
  size_t inputs;
  size_t width;
  bool is_interleaved = false;  // Whether a stack's rows go to gate and up in turn.
};

// Some checkpoints stack a layer's experts in two tensors, gate_up_proj and down_proj, and some
// transpose those. This relists them as the others store them: {e}.gate_proj.weight and so on.
// `block_rows` is how many rows share a scale, if they are quantized; none for all.
void unstack_experts(Ledger& ledger, const ExpertShape& experts, std::optional<size_t> block_rows);

}  // namespace isoline::checkpoint
