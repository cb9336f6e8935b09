#include "models/qwen_vision/encoder.h"

#include <cmath>

#include "base/log.h"
#include "models/qwen_vision/graph.h"

namespace isoline::models::qwen_vision {
namespace {

using Kind = MultiModalItem::Kind;

// The two points of a grid around one of `count` that spread over it from corner to corner, each
// with its weight.
std::array<std::pair<size_t, float>, 2> neighbours(size_t index, size_t count, size_t grid) {
  const double place =
      count > 1 ? static_cast<double>(index * (grid - 1)) / static_cast<double>(count - 1) : 0;
  const auto below = static_cast<size_t>(place);
  const auto past = static_cast<float>(place - static_cast<double>(below));
  return {std::pair(below, 1 - past), std::pair(std::min(below + 1, grid - 1), past)};
}

// The table is stretched over the patches, bilinearly.
void add_position(const Matrix& table, Size patches, size_t row, size_t column,
                  std::span<float> out) {
  const auto grid = static_cast<size_t>(std::sqrt(table.rows()));
  for (const auto& [y, by_row] : neighbours(row, patches.height, grid)) {
    for (const auto& [x, by_column] : neighbours(column, patches.width, grid)) {
      const std::span<const float> point = table.row(y * grid + x);
      for (size_t i = 0; i < out.size(); ++i) out[i] += by_row * by_column * point[i];
    }
  }
}

class QwenEncoder final : public Encoder {
 public:
  QwenEncoder(EncoderGraph built, const JsonFields& config, TokenId start)
      : patching_(built.patching) {
    graph = std::move(built.graph);
    host_weights = {built.positions};
    delimiters = {config.get("vision_start_token_id", start),
                  config.get("vision_end_token_id", start + 1)};
    placeholders = {config.get("image_token_id", start + 3),
                    config.get("video_token_id", start + 4)};
  }

  std::shared_ptr<const media::Processor> make_processor(const Files& files) const override {
    return std::make_shared<Processor>(files, patching_);
  }

  PatchReader load_patch_reader() const override {
    return [this, table = host_weights[0].read_rows(0, host_weights[0].rows())](
               const media::EncoderInput& input, size_t row, size_t column, std::span<float> out) {
      const auto [side, merge, frames] = patching_;
      auto next = out.begin();
      for (size_t channel = 0; channel < 3; ++channel) {
        for (size_t frame = 0; frame < frames; ++frame) {
          for (size_t y = row * side; y < (row + 1) * side; ++y) {
            for (size_t x = column * side; x < (column + 1) * side; ++x) {
              *next++ = input.value(frame, x, y, channel);
            }
          }
        }
      }
      add_position(table, {input.grid.width * merge, input.grid.height * merge}, row, column,
                   {next, out.end()});
    };
  }

  // Each of a video's encoder inputs has a time, a start and an end, in place of the template's.
  Surround in_template(Kind kind, Spellings names) const override {
    return kind == Kind::kVideo ? Surround{names[0], names[1]} : Surround();
  }

  Surround in_prompt(const MultiModalItem& item, size_t input, Spellings names) const override {
    if (item.kind == Kind::kImage) return {};
    return {fmt::format("<{:.1f} seconds>{}", item.seconds[input], names[0]), names[1]};
  }

  // M-RoPE: tokens are placed by row and column, and text goes on from the longer side.
  std::array<size_t, 3> coordinates_of(Size grid, size_t token) const override {
    return {0, token / grid.width, token % grid.width};
  }
  size_t positions_taken(Size grid) const override { return std::max(grid.width, grid.height); }

 private:
  Patching patching_;
};

std::optional<std::string> find_prefix(const checkpoint::WeightStore& weights) {
  for (const char* prefix : {"model.visual.", "visual.", "model.language_model.visual."}) {
    if (weights.is_dummy() || weights.has_prefix(prefix)) return prefix;
  }
  return std::nullopt;
}

}  // namespace

std::shared_ptr<const Encoder> build(const JsonFields& config, checkpoint::WeightStore& weights,
                                     size_t output_size, const Style& style) {
  const std::optional<JsonFields> own = config.get<JsonFields>("vision_config");
  const std::optional<std::string> prefix = find_prefix(weights);
  if (!own || !prefix) {
    if (own)
      log::warning("the config has a vision tower and the weights do not; serving text only");
    weights.set_aside(kModule, "only text is served");
    return nullptr;
  }
  return std::make_shared<QwenEncoder>(
      build_graph(*own, *prefix, weights, output_size, style.deep_stack), config,
      style.start_token);
}

}  // namespace isoline::models::qwen_vision
