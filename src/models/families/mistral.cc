#include "models/blocks/attention.h"
#include "models/blocks/language_model.h"

namespace isoline::models {

// Also Ministral, in which only some layers have the window.
Model mistral(const JsonFields& config, WeightStore& weights, const BuildOptions& options) {
  LanguageModel net(config, weights, options, {});
  Attention::Style style;
  if (!config.is_null("num_key_value_heads")) style.kv_heads = 8;
  const Attention attention(config, style);
  Attention::Window window;
  if (!config.is_null("sliding_window")) window = dimension(config, "sliding_window", 4096);
  const auto slides = layer_types(config, net.layers, "sliding_attention");

  ValueId x = net.embed();
  for (size_t i = 0; i < net.layers; ++i) {
    const std::string layer = net.start_layer(i);
    ValueId y = net.norm(layer + "input_layernorm", x);
    y = attention(net, layer + "self_attn", y, !slides || (*slides)[i] ? window : std::nullopt);
    x = net.residual(layer + "self_attn", x, y);
    y = net.mlp(layer + "mlp", net.norm(layer + "post_attention_layernorm", x));
    x = net.residual(layer + "mlp", x, y);
  }
  return net.finish(x, attention.positions);
}

}  // namespace isoline::models
