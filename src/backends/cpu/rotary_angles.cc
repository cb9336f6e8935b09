#include "backends/cpu/rotary_angles.h"

#include "base/portable_math.h"

namespace isoline::backends::cpu {

RotaryAngles::RotaryAngles(const graph::Graph& graph, size_t max_tokens) : positions_(max_tokens) {
  for (const graph::Node& node : graph.nodes) {
    if (const auto* rope = node.as<graph::Rope>()) {
      tables_.try_emplace(rope->rotary.get(), max_tokens, 2 * rope->rotary->frequencies.size());
    }
  }
}

void RotaryAngles::prepare(const Step& step, ThreadPool& pool) {
  for_each_token(step, [&](size_t row, const Chunk& /*chunk*/, size_t position) {
    positions_[row] = position;
  });
  pool.for_each(step.tokens.size(), [&](size_t row, size_t /*thread*/) {
    for (auto& [rotary, table] : tables_) {
      const size_t half = rotary->frequencies.size();
      for (size_t j = 0; j < half; ++j) {
        // The angle is rounded to float32, as it was in training.
        const size_t position = step.coordinate(row, rotary->axis_of(j), positions_[row]);
        const float angle = static_cast<float>(position) * rotary->frequencies[j];
        const auto [sin, cos] = isoline::portable::sincos(angle);
        table.row(row)[j] = static_cast<float>(cos) * rotary->amplitude;
        table.row(row)[half + j] = static_cast<float>(sin) * rotary->amplitude;
      }
    }
  });
}

}  // namespace isoline::backends::cpu
