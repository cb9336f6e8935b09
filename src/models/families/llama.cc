#include "models/blocks/attention.h"
#include "models/blocks/language_model.h"

namespace isoline::models {

Model llama(const JsonFields& config, WeightStore& weights, const BuildOptions& options) {
  // Llama has no window. Other engines disagree on whether to honour one that a config names.
  const size_t positions = dimension(config, "max_position_embeddings");
  if (config.get("sliding_window", positions) < positions) {
    config.reject("sliding_window", "has no defined meaning for the llama family");
  }
  LanguageModel net(config, weights, options, {});
  const bool bias = config.get("attention_bias", false);
  const Attention attention(config, {.qkv_bias = bias, .output_bias = bias});

  ValueId x = net.embed();
  for (size_t i = 0; i < net.layers; ++i) {
    const std::string layer = net.start_layer(i);
    ValueId y = attention(net, layer + "self_attn", net.norm(layer + "input_layernorm", x));
    x = net.residual(layer + "self_attn", x, y);
    y = net.norm(layer + "post_attention_layernorm", x);
    x = net.residual(layer + "mlp", x, net.mlp(layer + "mlp", y, config.get("mlp_bias", false)));
  }
  return net.finish(x, attention.positions);
}

}  // namespace isoline::models
