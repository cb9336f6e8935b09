// DeepSeek V3, and the families that have its latent attention and its MoE.

#include "models/blocks/language_model.h"
#include "models/blocks/latent_attention.h"
#include "models/blocks/moe.h"

namespace isoline::models {
namespace {

using Scoring = graph::TopKRouter::Scoring;

Model latent_decoder(LanguageModel& net, const LatentAttention& attention, const GroupedMoE& moe) {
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

}  // namespace

// Also Kimi K2.
Model deepseek_v3(const JsonFields& config, WeightStore& weights, const BuildOptions& options) {
  LanguageModel net(config, weights, options, {.has_experts = true, .defaults = R"({
      "q_lora_rank": 1536, "n_group": 8, "topk_group": 4, "routed_scaling_factor": 2.5,
      "first_k_dense_replace": 3})"});
  return latent_decoder(net, LatentAttention(net.config),
                        GroupedMoE(net.config, net.layers, Scoring::kIdentity));
}

Model kimi_k25(const JsonFields& config, WeightStore& weights, const BuildOptions& options) {
  const JsonFields text = config.require<JsonFields>("text_config");
  if (text.get<std::string>("model_type") != "kimi_k2")
    require_text(text, "model_type", "deepseek_v3");
  return without_encoder(deepseek_v3(config, weights, options), weights,
                         {"vision_tower", "mm_projector"});
}

// GLM-4.7-Flash.
Model glm4_moe_lite(const JsonFields& config, WeightStore& weights, const BuildOptions& options) {
  LanguageModel net(config, weights, options,
                    {.epsilon = 1e-5, .has_experts = true, .defaults = R"({
      "q_lora_rank": 768, "routed_scaling_factor": 1.8})"});
  GroupedMoE moe(net.config, net.layers, Scoring::kIdentity);
  const char* key = "mlp_layer_types";
  const auto types = config.list<std::string>(key);
  if (config.has(key) && types.size() != net.layers) config.reject(key, "must name every layer");
  if (types.empty() && config.get<size_t>("first_k_dense_replace", 1) != 1)
    config.reject("first_k_dense_replace", "must be 1, unless there are mlp_layer_types");
  for (size_t i = 0; i < net.layers; ++i)
    moe.in_layer[i] = types.empty() ? i > 0 : types[i] == "sparse";
  return latent_decoder(net, LatentAttention(net.config), moe);
}

Model mistral4(const JsonFields& config, WeightStore& weights, const BuildOptions& options) {
  LanguageModel net(config, weights, options,
                    {.has_experts = true, .defaults = R"({"q_lora_rank": 1024})"});
  require_rotary(net.config);
  return latent_decoder(net, LatentAttention(net.config, {.share = 1, .has_query_gains = true}),
                        GroupedMoE(net.config, net.layers, Scoring::kSoftmax));
}

}  // namespace isoline::models
