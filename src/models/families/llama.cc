#include "models/blocks/attention.h"
#include "models/blocks/language_model.h"
#include "models/vision/encoders.h"

namespace isoline::models {
namespace {

Model llama_decoder(LanguageModel& net, std::shared_ptr<const Encoder> encoder) {
  const JsonFields& config = net.config;
  // Llama has no window. Other engines disagree on whether to honour one that a config names.
  const size_t positions = dimension(config, "max_position_embeddings");
  if (config.get("sliding_window", positions) < positions) {
    config.reject("sliding_window", "has no defined meaning for the llama family");
  }
  const bool bias = config.get("attention_bias", false);
  const Attention attention(config, {.qkv_bias = bias, .output_bias = bias});

  ValueId x = net.embed(std::move(encoder));
  for (size_t i = 0; i < net.layers; ++i) {
    const std::string layer = net.start_layer(i);
    ValueId y = attention(net, layer + "self_attn", net.norm(layer + "input_layernorm", x));
    x = net.residual(layer + "self_attn", x, y);
    y = net.norm(layer + "post_attention_layernorm", x);
    x = net.residual(layer + "mlp", x, net.mlp(layer + "mlp", y, config.get("mlp_bias", false)));
  }
  return net.finish(x, attention.positions);
}

}  // namespace

Model llama(const JsonFields& config, WeightStore& weights, const BuildOptions& options) {
  LanguageModel net(config, weights, options, {});
  return llama_decoder(net, nullptr);
}

// Also SmolVLM.
Model idefics3(const JsonFields& config, WeightStore& weights, const BuildOptions& options) {
  require_text(config.require<JsonFields>("text_config"), "model_type", "llama");
  LanguageModel net(config, weights, options,
                    {.defaults = R"({
      "hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32,
      "num_attention_heads": 32, "max_position_embeddings": 2048})",
                     .names{"model.text_model."}});
  const std::vector<std::string> modules{"vision_model", "connector"};
  const bool sees = has_encoder(config, weights, modules);
  Model model = llama_decoder(
      net, sees ? vision::idefics3_encoder(config, weights, net.hidden_size) : nullptr);
  model.encoder_modules = modules;
  return model;
}

}  // namespace isoline::models
