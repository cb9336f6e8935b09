#include "engine/loading/vision.h"

#include <algorithm>
#include <cmath>

#include "backends/interface/patch_step.h"
#include "verify/op_check.h"

namespace isoline::engine {
namespace {

// The two points of a grid around one of `count` that spread over it from corner to corner.
struct Neighbours {
  Neighbours(size_t index, size_t count, size_t grid) {
    const double place =
        count > 1 ? static_cast<double>(index * (grid - 1)) / static_cast<double>(count - 1) : 0;
    const auto below = static_cast<size_t>(place);
    const auto past = static_cast<float>(place - static_cast<double>(below));
    points = {std::pair(below, 1 - past), std::pair(std::min(below + 1, grid - 1), past)};
  }

  std::array<std::pair<size_t, float>, 2> points;  // Each with its weight.
};

}  // namespace

Vision::Vision(const ModelSource& source, const Options& options,
               const backends::Capacity& capacity, const Ranks& ranks)
    : tower_(*source.model.tower),
      patching_(source.processor->patching),
      capacity_(capacity),
      positions_(tower_.positions->read_rows(0, tower_.positions->rows())),
      pool_(ranks.threads()),
      backend_(ranks.load(tower_.graph, ranks.placement().tower_layout(),
                          tower_options(source, options, capacity), pool_)) {}

Matrix Vision::encode(const media::EncoderInput& encoder_input,
                      const backends::LoadedAdapter* adapter, const std::function<void()>& go_on) {
  const std::lock_guard lock(mutex_);
  backends::PatchStep patches(tower_.graph, encoder_input.grid.height, encoder_input.grid.width,
                              adapter);
  const backends::Step& step = patches.step();
  const media::Size size{encoder_input.grid.width * patching_.merge,
                         encoder_input.grid.height * patching_.merge};
  pool_.for_each(step.tokens.size(), [&](size_t patch, size_t /*thread*/) {
    const auto [time, row, column] = step.coordinates[patch];
    const std::span<float> features = patches.features(patch);
    encoder_input.read_patch(patching_, row, column, features.first(patching_.patch_values()));
    add_position(size, row, column, features.subspan(patching_.patch_values()));
  });

  const MatrixView rows =
      backend_->run_watched(step, [&](const backends::Trace& /*trace*/) { go_on(); });
  Matrix result(rows.rows, rows.columns);
  for (size_t row = 0; row < rows.rows; ++row)
    std::ranges::copy(rows.row(row), result.row(row).begin());
  return result;
}

// The table is stretched over the encoder input, bilinearly.
void Vision::add_position(media::Size patches, size_t row, size_t column,
                          std::span<float> out) const {
  const auto grid = static_cast<size_t>(std::sqrt(positions_.rows()));
  for (const auto& [y, by_row] : Neighbours(row, patches.height, grid).points) {
    for (const auto& [x, by_column] : Neighbours(column, patches.width, grid).points) {
      const std::span<const float> point = positions_.row(y * grid + x);
      for (size_t i = 0; i < out.size(); ++i) out[i] += by_row * by_column * point[i];
    }
  }
}

size_t Vision::check(verify::Depth depth, const graph::Adapter* adapter,
                     const backends::LoadedAdapter* loaded) {
  const std::lock_guard lock(mutex_);
  const auto check_in = [&](std::optional<size_t> bucket, size_t tokens, const std::string& where) {
    backends::PatchStep patches(tower_.graph, 1, std::min(tokens, max_tokens()), loaded);
    patches.fill_at_random();
    patches.use_bucket(bucket);
    verify::OpCheck ops(backend_->rounding(), depth, pool_, adapter);
    backend_->run(patches.step(), [&](const backends::Trace& trace) {
      if (const auto fault = ops.check(trace, patches.step()))
        fail("self-check failed {}at {}", where, *fault);
    });
    return ops.values_compared();
  };
  size_t compared = check_in(std::nullopt, 2, "");
  const std::vector<std::string> buckets = backend_->buckets();
  for (size_t i = 0; i < buckets.size() && adapter == nullptr; ++i) {
    compared += check_in(i, 1, "in the tower's program for " + buckets[i] + ", ");
  }
  return compared;
}

}  // namespace isoline::engine
