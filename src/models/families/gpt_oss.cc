#include "models/blocks/attention.h"
#include "models/blocks/language_model.h"
#include "models/blocks/moe.h"

namespace isoline::models {

Model gpt_oss(const JsonFields& config, WeightStore& weights, const BuildOptions& options) {
  LanguageModel net(config, weights, options, {.epsilon = 1e-5, .has_experts = true});
  require_rotary(config);
  const bool bias = config.get("attention_bias", true);
  const Attention attention(config, {.kv_heads = 8,
                                     .head_size = 64,
                                     .qkv_bias = bias,
                                     .output_bias = bias,
                                     .has_sinks = true,
                                     .rotary{.theta = 150'000}});
  const std::vector<bool> slides = sliding_layers(config, net.layers, 2);
  const Attention::Window window = dimension(config, "sliding_window", 128);

  if (static_cast<float>(config.get<double>("swiglu_alpha", kQuickGeluSlope)) != kQuickGeluSlope)
    config.reject("swiglu_alpha", "must be 1.702");
  MoE moe(config, net.layers, {.width = "intermediate_size"});
  moe.has_biases = true;
  moe.glu = {ActivationFn::kQuickGelu, static_cast<float>(positive(config, "swiglu_limit", 7)), 1};

  ValueId x = net.embed();
  for (size_t i = 0; i < net.layers; ++i) {
    const std::string layer = net.start_layer(i);
    ValueId y = net.norm(layer + "input_layernorm", x);
    y = attention(net, layer + "self_attn", y, slides[i] ? window : std::nullopt);
    x = net.residual(layer + "self_attn", x, y);

    y = net.norm(layer + "post_attention_layernorm", x);
    const ValueId logits = net.router_linear(layer + "mlp.router", y, moe.experts, /*bias=*/true);
    const ValueId routes =
        net.graph.route(layer + "mlp.route", logits, {moe.top_k, /*renormalize=*/true});
    x = net.residual(layer + "mlp", x, moe.run_experts(net, layer + "mlp.experts", y, routes));
  }
  return net.finish(x, attention.positions);
}

}  // namespace isoline::models
