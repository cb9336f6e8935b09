#include "measure/workload.h"

#include <fmt/core.h>

#include "graph/select_early.h"

namespace isoline::measure {

std::string Workload::name() const {
  std::string text = phase == Phase::kPrefill ? fmt::format("prefill {}", tokens) : "decode";
  if (sequences > 1) text += fmt::format(", {} sequences", sequences);
  if (depth > 0) text += fmt::format(" at depth {}", depth);
  return text;
}

Cost::Cost(const graph::Graph& graph, const backends::Rounding& rounding,
           const Workload& workload) {
  const bool prefill = workload.phase == Workload::Phase::kPrefill;
  const size_t steps = prefill ? 1 : workload.tokens;
  const size_t last = workload.depth + workload.tokens - 1;
  const auto times = [](size_t a, size_t b) {
    return static_cast<double>(a) * static_cast<double>(b);
  };

  const graph::Graph least = graph::select_early(graph);
  for (const graph::Node& node : least.nodes) {
    if (const auto* linear = node.as<graph::Linear>()) {
      const size_t weights = linear->weight.rows() * linear->weight.columns();
      const bool all_tokens = least.values[node.output].axis == graph::Axis::kTokens;
      const bool rounded = rounding.weights && !linear->weight.quantization();
      bytes +=
          times(steps, rounded ? weights * size_of(*rounding.weights) : linear->weight.bytes());
      flops += times(workload.sequences * (all_tokens ? workload.tokens : steps), 2 * weights);
    } else if (const auto* attention = node.as<graph::Attention>()) {
      const graph::KvCache& cache = least.caches[attention->cache];
      size_t keys_seen = 0;
      for (size_t position = workload.depth; position <= last; ++position) {
        keys_seen += position + 1 - attention->first_visible(position);
      }
      const size_t keys_read =
          prefill ? last + 1 - attention->first_visible(workload.depth) : keys_seen;
      bytes += times(workload.sequences * keys_read,
                     2 * cache.heads * cache.head_size * size_of(rounding.cache));
      flops += times(workload.sequences * keys_seen, 4 * attention->heads * cache.head_size);
    }
  }
}

}  // namespace isoline::measure
