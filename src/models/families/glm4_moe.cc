// GLM-4.5 to GLM-4.7: grouped-query attention, and DeepSeek V3's MoE.

#include "models/blocks/attention.h"
#include "models/blocks/language_model.h"
#include "models/blocks/moe.h"

namespace isoline::models {

Model glm4_moe(const JsonFields& config, WeightStore& weights, const BuildOptions& options) {
  LanguageModel net(config, weights, options,
                    {.epsilon = 1e-5, .has_experts = true, .defaults = R"({
      "num_key_value_heads": 8, "first_k_dense_replace": 1})"});
  const Attention attention(net.config, {.qkv_bias = config.get("attention_bias", false),
                                         .qk_norm = config.get("use_qk_norm", false),
                                         .rotary{.share = 0.5}});
  const GroupedMoE moe(net.config, net.layers, graph::TopKRouter::Scoring::kIdentity);

  ValueId x = net.embed();
  for (size_t i = 0; i < net.layers; ++i) {
    const std::string layer = net.start_layer(i);
    ValueId y = attention(net, layer + "self_attn", net.norm(layer + "input_layernorm", x));
    x = net.residual(layer + "self_attn", x, y);
    y = net.norm(layer + "post_attention_layernorm", x);
    y = moe.in_layer[i] ? moe(net, layer + "mlp", y) : net.mlp(layer + "mlp", y);
    x = net.residual(layer + "mlp", x, y);
  }
  net.set_aside_mtp_layers();
  return net.finish(x, attention.positions);
}

}  // namespace isoline::models
