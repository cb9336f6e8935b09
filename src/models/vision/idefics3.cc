// The encoder of Idefics3 and SmolVLM: SigLIP on each tile of an image, and on the whole of it.

#include <fmt/core.h>

#include "base/arithmetic.h"
#include "models/blocks/config.h"
#include "models/vision/encoders.h"
#include "models/vision/image_processor.h"
#include "models/vision/siglip.h"

namespace isoline::models::vision {
namespace {

using media::Size;

constexpr size_t kMaxEdge = 4096;  // transformers scales a longer one down again.

// Gives the longer side this length, and the other one what `round` makes of its proportion.
Size with_longer_side(Size size, size_t length, const std::function<size_t(size_t)>& round) {
  const double aspect = static_cast<double>(size.width) / static_cast<double>(size.height);
  const auto longer = static_cast<double>(length);
  return size.width >= size.height ? Size{length, round(static_cast<size_t>(longer / aspect))}
                                   : Size{round(static_cast<size_t>(longer * aspect)), length};
}

ImageProcessor::Plan plan_tiles(size_t side, const JsonFields& settings, Size stored,
                                bool is_low_detail) {
  if (const auto tile = settings.get<JsonFields>("max_image_size");
      tile && tile->get("longest_edge", side) != side)
    tile->reject("longest_edge", "must be the image_size of config.json");
  const auto size = settings.require<JsonFields>("size");
  size.allow_only({"longest_edge"});
  const size_t edge = at_most(size, "longest_edge", std::nullopt, kMaxEdge);
  const Size scaled = with_longer_side(
      stored, edge, [](size_t other) { return std::max<size_t>(round_up(other, 2), 1); });
  if (is_low_detail || !settings.get("do_image_splitting", true)) return {{scaled, {side, side}}};
  const Size tiled =
      with_longer_side(scaled, round_up(std::max(scaled.width, scaled.height), side),
                       [&](size_t other) { return round_up(std::max<size_t>(other, 1), side); });
  return {{scaled, tiled}, tiled == Size{side, side} ? std::nullopt : std::optional(side)};
}

class Idefics3Encoder final : public SiglipEncoder {
 public:
  Idefics3Encoder(const JsonFields& config, checkpoint::WeightStore& weights, size_t output_size)
      : merge_(at_most(config, "scale_factor", 2, 8)) {
    Network net{weights};
    ValueId x = build_tower(net, config.require<JsonFields>("vision_config").with_defaults(R"({
        "hidden_size": 1152, "num_attention_heads": 16, "patch_size": 32})"),
                            "model.vision_model.");
    if (patches_a_side() % merge_ != 0)
      config.reject("scale_factor", "must divide the patches of a side");
    x = net.graph.patch_merge("model.connector.pixel_shuffle", x, {merge_ * merge_});
    graph =
        net.graph.finish(net.linear("model.connector.modality_projection.proj", x, output_size));
    placeholders = {config.get("image_token_id", 128'257)};
  }

  std::shared_ptr<const media::Processor> make_processor(const Files& files) const override {
    const size_t across = patches_a_side() / merge_;
    return std::make_shared<ImageProcessor>(
        files, ImageProcessor::Rules{
                   .defaults = R"({"resample": 1, "size": {"longest_edge": 1456}})",
                   .kwargs = {"size", "do_image_splitting"},
                   .how_to_shrink = "lower size.longest_edge in mm_processor_kwargs",
                   .token_side = merge_ * patch_size(),
                   .max_tokens = [across](const JsonFields&) { return across * across; },
                   .plan = std::bind_front(plan_tiles, patches_a_side() * patch_size())});
  }

  Surround in_prompt(const media::MultiModalItem& item, size_t input,
                     Spellings /*names*/) const override {
    const std::string around = "<fake_token_around_image>";
    if (input + 1 == item.encoder_inputs.size())
      return {(input > 0 ? "\n" : "") + around + "<global-img>", around};
    const size_t column = input % item.tile_columns + 1;
    return {fmt::format("{}<row_{}_col_{}>", around, input / item.tile_columns + 1, column),
            column == item.tile_columns ? "\n" : ""};
  }

 private:
  size_t merge_;
};

}  // namespace

std::shared_ptr<const Encoder> idefics3_encoder(const JsonFields& config,
                                                checkpoint::WeightStore& weights,
                                                size_t output_size) {
  return std::make_shared<Idefics3Encoder>(config, weights, output_size);
}

}  // namespace isoline::models::vision
