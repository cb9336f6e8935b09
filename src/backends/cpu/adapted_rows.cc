#include "backends/cpu/adapted_rows.h"

#include <algorithm>

namespace isoline::backends::cpu {

void AdaptedRows::prepare(const Step& step) {
  auto& [tokens, outputs] = stretches_;
  tokens.clear();
  outputs.clear();
  if (std::ranges::none_of(step.chunks, &Chunk::adapter)) return;

  const auto extend = [](std::vector<Stretch>& stretches, size_t rows,
                         const PackedAdapter* adapter) {
    if (stretches.empty() || stretches.back().adapter != adapter) {
      stretches.push_back(
          {stretches.empty() ? 0 : stretches.back().first + stretches.back().count, 0, adapter});
    }
    stretches.back().count += rows;
  };
  size_t width = 0;
  for (const Chunk& chunk : step.chunks) {
    const auto* adapter = static_cast<const PackedAdapter*>(chunk.adapter);
    extend(tokens, chunk.length, adapter);
    if (adapter != nullptr) width = std::max(width, adapter->widest_shrink());
  }
  for (const size_t row : step.outputs) extend(outputs, 1, adapter_of(graph::Axis::kTokens, row));

  reduced_.stride = width * size_of(reduced_.encoding);
  memory_.reserve(reduced_.most_rows * reduced_.stride);
  reduced_.data = memory_.at<std::byte>(0, 0);
}

const PackedAdapter* AdaptedRows::adapter_of(graph::Axis axis, size_t row) const {
  const std::vector<Stretch>& all = stretches(axis);
  return all.empty() ? nullptr
                     : std::prev(std::ranges::upper_bound(all, row, {}, &Stretch::first))->adapter;
}

void AdaptedRows::shrink(const PackedShrink& shrink, const PanelTask& task) const {
  const size_t first = task.panel * kPanelWidth;
  shrink.down->multiply(task);
  task.kernels.add_scaled({.rows = task.rows,
                           .parts = task.sums,
                           .parts_per_row = 1,
                           .scales = &shrink.scales[first],
                           .sums = task.sums});
  task.kernels.finish({.rows = task.rows,
                       .sums = task.sums,
                       .out = reduced_.at(task.first_row, first),
                       .out_stride = reduced_.stride});
}

void AdaptedRows::expand(const PackedDelta& delta, const PanelTask& task) const {
  if (delta.up == nullptr) return;
  Activation directions = reduced_;
  directions.data = reduced_.at(0, delta.first_direction).data;
  delta.up->multiply({.kernels = task.kernels,
                      .x = directions,
                      .first_row = task.first_row,
                      .rows = task.rows,
                      .panel = task.panel,
                      .sums = task.sums,
                      .prefetch_next = delta.up->panel(task.panel + 1),
                      .accumulate = true});
  if (delta.gains.empty()) return;
  task.kernels.add_scaled({.rows = task.rows,
                           .parts = task.sums,
                           .parts_per_row = 1,
                           .scales = &delta.gains[task.panel * kPanelWidth],
                           .sums = task.sums});
}

}  // namespace isoline::backends::cpu
