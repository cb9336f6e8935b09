#pragma once

#include <string>

#include "backends/interface/backend.h"
#include "measure/machine_limits.h"

namespace isoline::measure {

struct Workload {
  enum class Phase : uint8_t { kPrefill, kDecode, kTower };

  Phase phase;
  size_t sequences;
  size_t depth;   // Tokens that each sequence has in the cache to begin with.
  size_t tokens;  // New ones for each sequence: all at once in prefill, one a step in decode.
                  // For a vision tower they are patches, in a square.

  size_t total_tokens() const { return sequences * tokens; }
  std::string name() const;
};

// The least that any engine must do for a workload.
struct Cost {
  // Counts the weights once for each step, the cache as far as attention sees it, and two
  // operations for each weight and each cached number. After the last attention, only the tokens
  // whose logits are wanted count. Of a layer's experts, a step reads `distinct_experts`, or else
  // just one token's. A recurrent state is read and written once a step.
  Cost(const graph::Graph& graph, const backends::Rounding& rounding, const Workload& workload,
       std::optional<double> distinct_experts = {});

  double bytes = 0;
  double flops = 0;

  bool is_memory_bound(const backends::Limits& limits) const {
    return bytes / limits.bytes_per_second > flops / limits.flops;
  }
  double seconds(const backends::Limits& limits) const {
    return is_memory_bound(limits) ? bytes / limits.bytes_per_second : flops / limits.flops;
  }
};

}  // namespace isoline::measure
