#include "models/blocks/attention.h"
#include "models/blocks/language_model.h"
#include "models/blocks/moe.h"

namespace isoline::models {

Model qwen3_moe(const JsonFields& config, WeightStore& weights, const BuildOptions& options) {
  LanguageModel net(config, weights, options, {.has_experts = true});
  const bool bias = config.get("attention_bias", false);
  const Attention attention(config, {.qkv_bias = bias, .output_bias = bias, .qk_norm = true});
  const Attention::Window window = sliding_window(config);  // Unlike in Qwen3, for every layer.
  MoE moe(config, net.layers);
  moe.renormalize = config.get("norm_topk_prob", false);
  moe.read_dense_layers(config);

  ValueId x = net.embed();
  for (size_t i = 0; i < net.layers; ++i) {
    const std::string layer = net.start_layer(i);
    ValueId y = attention(net, layer + "self_attn", net.norm(layer + "input_layernorm", x), window);
    x = net.residual(layer + "self_attn", x, y);
    y = net.norm(layer + "post_attention_layernorm", x);
    y = moe.in_layer[i] ? moe(net, layer + "mlp", y) : net.mlp(layer + "mlp", y);
    x = net.residual(layer + "mlp", x, y);
  }
  return net.finish(x, attention.positions);
}

}  // namespace isoline::models
