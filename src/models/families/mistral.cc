// Mistral, and its kin that have neither latent attention nor an encoder that is served.

#include "models/blocks/attention.h"
#include "models/blocks/language_model.h"
#include "models/blocks/moe.h"

namespace isoline::models {
namespace {

Model mistral_decoder(LanguageModel& net, Attention::Style style,
                      const std::optional<MoE>& moe = std::nullopt) {
  const JsonFields& config = net.config;
  if (!config.is_null("num_key_value_heads")) style.kv_heads = 8;
  const Attention attention(config, style);
  Attention::Window window;
  if (config.has("sliding_window")) window = dimension(config, "sliding_window");
  const auto slides = layer_types(config, net.layers, "sliding_attention");

  ValueId x = net.embed();
  for (size_t i = 0; i < net.layers; ++i) {
    const std::string layer = net.start_layer(i);
    ValueId y = net.norm(layer + "input_layernorm", x);
    y = attention(net, layer + "self_attn", y, !slides || (*slides)[i] ? window : std::nullopt);
    x = net.residual(layer + "self_attn", x, y);
    y = net.norm(layer + "post_attention_layernorm", x);
    y = moe ? (*moe)(net, layer + "mlp", y) : net.mlp(layer + "mlp", y);
    x = net.residual(layer + "mlp", x, y);
  }
  return net.finish(x, attention.positions);
}

}  // namespace

// Also Ministral, in which only some layers have the window.
Model mistral(const JsonFields& config, WeightStore& weights, const BuildOptions& options) {
  LanguageModel net(config, weights, options, {.defaults = R"({"sliding_window": 4096})"});
  return mistral_decoder(net, {});
}

Model ministral3(const JsonFields& config, WeightStore& weights, const BuildOptions& options) {
  LanguageModel net(config, weights, options, {.epsilon = 1e-5});
  require_rotary(net.config);
  return mistral_decoder(net, {.head_size = 128, .rotary{.has_query_gains = true}});
}

Model mixtral(const JsonFields& config, WeightStore& weights, const BuildOptions& options) {
  LanguageModel net(config, weights, options, {.epsilon = 1e-5, .has_experts = true});
  return mistral_decoder(net, {.rotary{.theta = 1e6}},
                         MoE(config, net.layers, {.width = "intermediate_size"}));
}

Family mistral4;

// A wrapper, which adds Pixtral's encoder to one of three language models.
Model mistral3(const JsonFields& config, WeightStore& weights, const BuildOptions& options) {
  const JsonFields text = config.require<JsonFields>("text_config");
  const auto type = text.get<std::string>("model_type", "mistral");
  if (type != "mistral" && type != "ministral3" && type != "mistral4")
    text.reject("model_type", "must be mistral, ministral3 or mistral4");
  Family* family = type == "mistral" ? mistral : (type == "mistral4" ? mistral4 : ministral3);
  const JsonFields tied = config.with_defaults(
      weights.has_matrix("lm_head") ? "{}" : R"({"tie_word_embeddings": true})");
  return without_encoder(family(tied, weights, options), weights,
                         {"vision_tower", "multi_modal_projector"});
}

}  // namespace isoline::models
