// Gemma 3's encoder: SigLIP, whose patches are averaged in squares and projected.

#include "models/blocks/config.h"
#include "models/vision/encoders.h"
#include "models/vision/image_processor.h"
#include "models/vision/pooling.h"
#include "models/vision/siglip.h"

namespace isoline::models::vision {
namespace {

class Gemma3Encoder final : public SiglipEncoder {
 public:
  Gemma3Encoder(const JsonFields& config, checkpoint::WeightStore& weights, size_t output_size)
      : tokens_(dimension(config, "mm_tokens_per_image", 256)) {
    Network net{weights};
    ValueId x = build_tower(net, config.require<JsonFields>("vision_config").with_defaults(R"({
        "hidden_size": 768, "num_attention_heads": 12, "patch_size": 16})"),
                            "model.vision_tower.");
    const auto across = static_cast<size_t>(std::sqrt(tokens_));
    if (across * across != tokens_ || patches_a_side() % across != 0 ||
        patches_a_side() > 8 * across)
      config.reject("mm_tokens_per_image",
                    "must divide the patches into squares of at most 8 a side");
    merge_ = patches_a_side() / across;

    const std::string name = "model.multi_modal_projector.";
    x = average_pool(net, name + "pooled", x, merge_);
    const size_t hidden = net.graph.width(x);
    const Weight gains = weights.take_vector(name + "mm_soft_emb_norm.weight", hidden);
    x = net.graph.norm(name + "mm_soft_emb_norm", x, {gains, net.epsilon, 1});
    const Weight projection =
        weights.take_transposed(name + "mm_input_projection_weight", output_size, hidden);
    graph = net.graph.finish(net.graph.linear(name + "mm_input_projection", x, {projection}));

    const auto token = [&](const std::string& kind, TokenId fallback) {
      return config.get(kind + "_token_id", config.get(kind + "_token_index", fallback));
    };
    delimiters = {token("boi", 255'999), token("eoi", 256'000)};
    placeholders = {token("image", 262'144)};
    image_in_template = delimiters[0];
  }

  std::shared_ptr<const media::Processor> make_processor(const Files& files) const override {
    const auto plan = [side = patches_a_side() * patch_size()](const JsonFields& settings,
                                                               media::Size /*stored*/,
                                                               bool /*is_low_detail*/) {
      require_false(settings, "do_pan_and_scan");
      const JsonFields size = settings.get("size", settings);
      for (const char* key : {"height", "width"}) {
        if (size.get(key, side) != side) size.reject(key, "must be the image_size of config.json");
      }
      return ImageProcessor::Plan{{{side, side}}};
    };
    return std::make_shared<ImageProcessor>(
        files, ImageProcessor::Rules{
                   .defaults = R"({"resample": 2})",
                   .kwargs = {"do_pan_and_scan"},
                   .how_to_shrink = "every image takes the same number",
                   .token_side = merge_ * patch_size(),
                   .max_tokens = [tokens = tokens_](const JsonFields&) { return tokens; },
                   .plan = plan});
  }

  Surround in_prompt(const media::MultiModalItem& /*item*/, size_t /*input*/,
                     Spellings names) const override {
    return {"\n\n" + names[0], names[1] + "\n\n"};
  }

 private:
  size_t tokens_;
  size_t merge_ = 0;
};

}  // namespace

std::shared_ptr<const Encoder> gemma3_encoder(const JsonFields& config,
                                              checkpoint::WeightStore& weights,
                                              size_t output_size) {
  return std::make_shared<Gemma3Encoder>(config, weights, output_size);
}

}  // namespace isoline::models::vision
