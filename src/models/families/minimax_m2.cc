#include "models/blocks/attention.h"
#include "models/blocks/language_model.h"
#include "models/blocks/moe.h"

namespace isoline::models {

Model minimax_m2(const JsonFields& config, WeightStore& weights, const BuildOptions& options) {
  LanguageModel net(config, weights, options, {.has_experts = true});
  require_text(config, "scoring_func", "sigmoid");
  const size_t head_size = dimension(config, "head_dim", 128);
  const double share = static_cast<double>(at_most(config, "rotary_dim", head_size, head_size)) /
                       static_cast<double>(head_size);
  const Attention attention(
      config, {.kv_heads = 8, .head_size = head_size, .rotary{.share = share, .theta = 5e6}});
  const MoE moe(config, net.layers, {.width = "intermediate_size"});

  ValueId x = net.embed();
  for (size_t i = 0; i < net.layers; ++i) {
    const std::string layer = net.start_layer(i);
    const std::string name = layer + "self_attn";
    auto [q, k, v] = attention.project(net, name, net.norm(layer + "input_layernorm", x));
    q = net.norm(name + ".q_norm", q);  // Across all the heads.
    k = net.norm(name + ".k_norm", k);
    ValueId y =
        net.linear(name + ".o_proj", attention.attend(net, name, {q, k, v}), net.hidden_size);
    x = net.residual(name, x, y);

    y = net.norm(layer + "post_attention_layernorm", x);
    const ValueId routes =
        route_by_sigmoid(net, layer + "mlp", net.router_linear(layer + "mlp.gate", y, moe.experts),
                         layer + "mlp.e_score_correction_bias", {moe.top_k, /*renormalize=*/true});
    x = net.residual(layer + "mlp", x, moe.run_experts(net, layer + "mlp.experts", y, routes));
  }
  return net.finish(x, attention.positions);
}

}  // namespace isoline::models
