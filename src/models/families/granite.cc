// Granite 3: Llama with four multipliers.

#include "models/blocks/attention.h"
#include "models/blocks/language_model.h"

namespace isoline::models {

Model granite(const JsonFields& config, WeightStore& weights, const BuildOptions& options) {
  LanguageModel net(config, weights, options, {});
  net.logit_divisor = positive(config, "logits_scaling", 1);
  const bool bias = config.get("attention_bias", false);
  const Attention attention(config, {.qkv_bias = bias,
                                     .output_bias = bias,
                                     .scale = positive(config, "attention_multiplier", 1)});
  const double damping = positive(config, "residual_multiplier", 1);
  const auto residual = [&](const std::string& name, ValueId x, ValueId y) {
    return net.residual(name, x, net.scale(name + ".damped", y, damping));
  };

  ValueId x = net.embed(nullptr, positive(config, "embedding_multiplier", 1));
  for (size_t i = 0; i < net.layers; ++i) {
    const std::string layer = net.start_layer(i);
    ValueId y = attention(net, layer + "self_attn", net.norm(layer + "input_layernorm", x));
    x = residual(layer + "self_attn", x, y);
    y = net.norm(layer + "post_attention_layernorm", x);
    x = residual(layer + "mlp", x, net.mlp(layer + "mlp", y, config.get("mlp_bias", false)));
  }
  return net.finish(x, attention.positions);
}

}  // namespace isoline::models
