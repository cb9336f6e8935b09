#include "measure/workload.h"

#include <fmt/core.h>

#include "backends/interface/int8_cache.h"
#include "graph/select_early.h"

namespace isoline::measure {

std::string Workload::name() const {
  if (phase == Phase::kTower) return fmt::format("tower, {} patches", tokens);
  std::string text = phase == Phase::kPrefill ? fmt::format("prefill {}", tokens) : "decode";
  if (sequences > 1) text += fmt::format(", {} sequences", sequences);
  if (depth > 0) text += fmt::format(" at depth {}", depth);
  return text;
}

Cost::Cost(const graph::Graph& graph, const backends::Rounding& rounding, const Workload& workload,
           std::optional<double> distinct_experts) {
  const bool prefill = workload.phase != Workload::Phase::kDecode;
  const size_t steps = prefill ? 1 : workload.tokens;
  size_t outputs = steps;
  const size_t last = workload.depth + workload.tokens - 1;
  const auto times = [](size_t a, size_t b) {
    return static_cast<double>(a) * static_cast<double>(b);
  };

  const graph::Graph least = graph::select_early(graph);
  for (const graph::Node& node : least.nodes) {
    const bool all_tokens = least.values[node.output].axis == graph::Axis::kTokens;
    const auto add_matmuls = [&](const graph::Weight& weight, size_t per_row, double per_step) {
      const size_t count = weight.rows() * weight.columns();
      const bool rounded = rounding.weights && !weight.quantization();
      bytes +=
          per_step * times(steps, rounded ? count * size_of(*rounding.weights) : weight.bytes());
      flops +=
          times(workload.sequences * (all_tokens ? workload.tokens : outputs), 2 * per_row * count);
    };
    const auto add_state = [&](size_t index, size_t operations_per_element) {
      const size_t size = least.states[index].bytes();
      bytes += times(workload.sequences * steps, 2 * size);
      flops += times(workload.total_tokens(), operations_per_element * size / sizeof(float));
    };
    if (const auto* linear = node.as<graph::Linear>()) {
      add_matmuls(linear->weight, 1, 1);
    } else if (const auto* heads = node.as<graph::HeadLinear>()) {
      for (const graph::Weight& matrix : heads->matrices) add_matmuls(matrix, 1, 1);
    } else if (!experts_of(node.op).empty()) {
      const size_t top_k = least.values[node.inputs[1]].width / 2;
      add_matmuls(*matrix_of(experts_of(node.op)[0]), top_k,
                  distinct_experts.value_or(static_cast<double>(top_k)));
    } else if (const auto* join = node.as<graph::PatchMerge>()) {
      outputs = workload.tokens / join->count;
    } else if (const auto* convolution = node.as<graph::Convolution>()) {
      add_state(convolution->state, 2);
    } else if (const auto* delta = node.as<graph::GatedDelta>()) {
      add_state(delta->state, 6);
    } else if (const auto* attention = node.as<graph::Attention>()) {
      const graph::KvCache& cache = least.caches[attention->cache];
      size_t keys_seen = 0;
      for (size_t position = workload.depth; position <= last; ++position) {
        keys_seen +=
            attention->end_of_visible(position, last + 1, 0) - attention->first_visible(position);
      }
      const size_t keys_read =
          prefill ? last + 1 - attention->first_visible(workload.depth) : keys_seen;
      const size_t head_bytes = rounding.cache == DType::kInt8
                                    ? backends::int8_head_bytes(cache.head_size)
                                    : cache.head_size * size_of(rounding.cache);
      bytes += times(workload.sequences * keys_read,
                     (cache.is_latent ? 1 : 2) * cache.heads * head_bytes);
      flops += times(workload.sequences * keys_seen, 4 * attention->heads * cache.head_size);
    }
  }
}

}  // namespace isoline::measure
