// SmolLM3: Llama, in which some layers have no rotary positions.

#include "models/blocks/attention.h"
#include "models/blocks/language_model.h"

namespace isoline::models {

Model smollm3(const JsonFields& config, WeightStore& weights, const BuildOptions& options) {
  LanguageModel net(config, weights, options,
                    {.defaults = R"({"num_key_value_heads": 4, "tie_word_embeddings": true})"});
  const bool bias = config.get("attention_bias", false);
  Attention::Style style{.qkv_bias = bias, .output_bias = bias, .rotary{.theta = 2e6}};
  const Attention with_rotary(net.config, style);
  style.rotates = false;
  const Attention without_rotary(net.config, style);

  const size_t interval = dimension(config, "no_rope_layer_interval", 4);
  const char* key = "no_rope_layers";  // Despite its name, 1 is for a layer that has them.
  const auto listed = config.list<size_t>(key);
  if (config.has(key) && listed.size() < net.layers) config.reject(key, "must cover every layer");
  const auto types = layer_types(config, net.layers, "sliding_attention");
  Attention::Window window;
  if (config.has("sliding_window")) window = dimension(config, "sliding_window");
  const bool uses_window = config.get("use_sliding_window", false) && window;

  ValueId x = net.embed();
  for (size_t i = 0; i < net.layers; ++i) {
    const bool rotates = listed.empty() ? (i + 1) % interval != 0 : listed[i] != 0;
    const bool slides = types ? (*types)[i] : uses_window && !rotates;
    if (slides && !uses_window)
      config.reject("layer_types", "has sliding layers, but no window is in use");
    const Attention& attention = rotates ? with_rotary : without_rotary;

    const std::string layer = net.start_layer(i);
    ValueId y = net.norm(layer + "input_layernorm", x);
    y = attention(net, layer + "self_attn", y, slides ? window : std::nullopt);
    x = net.residual(layer + "self_attn", x, y);
    y = net.norm(layer + "post_attention_layernorm", x);
    x = net.residual(layer + "mlp", x, net.mlp(layer + "mlp", y, config.get("mlp_bias", false)));
  }
  return net.finish(x, with_rotary.positions);
}

}  // namespace isoline::models
