#include "models/blocks/attention.h"
#include "models/blocks/language_model.h"
#include "models/blocks/moe.h"
#include "models/qwen_vision/encoder.h"

namespace isoline::models {
namespace {

Model vision_qwen(const JsonFields& config, WeightStore& weights, const BuildOptions& options,
                  bool has_experts) {
  LanguageModel net(config, weights, options, {.has_experts = has_experts});
  const bool bias = net.config.get("attention_bias", false);
  Attention::Style style{.qkv_bias = bias, .output_bias = bias, .qk_norm = true};
  style.rotary = {.sections = {24, 20, 20}, .theta = 500'000};
  if (!has_experts) style.head_size = 128;
  const Attention attention(net.config, style);
  std::optional<MoE> moe;
  if (has_experts) moe.emplace(net.config, net.layers).read_dense_layers(net.config);
  const auto encoder = qwen_vision::build(config, weights, net.hidden_size,
                                          {.deep_stack = true, .start_token = 151'652});

  ValueId x = net.embed(encoder);
  for (size_t i = 0; i < net.layers; ++i) {
    const std::string layer = net.start_layer(i);
    ValueId y = attention(net, layer + "self_attn", net.norm(layer + "input_layernorm", x));
    x = net.residual(layer + "self_attn", x, y);
    y = net.norm(layer + "post_attention_layernorm", x);
    y = moe && moe->in_layer[i] ? (*moe)(net, layer + "mlp", y) : net.mlp(layer + "mlp", y);
    x = net.residual(layer + "mlp", x, y);
    // DeepStack: the encoder's further outputs are added after the first layers, one to each.
    const size_t first = (i + 1) * net.hidden_size;
    if (encoder && first < encoder->graph.values[encoder->graph.logits].width) {
      x = net.graph.inject(layer + "deepstack", x, {.first = first, .replaces = false});
    }
  }
  Model model = net.finish(x, attention.positions);
  model.encoder_modules = {qwen_vision::kModule};
  return model;
}

}  // namespace

Model qwen3_vl(const JsonFields& config, WeightStore& weights, const BuildOptions& options) {
  return vision_qwen(config, weights, options, /*has_experts=*/false);
}

Model qwen3_vl_moe(const JsonFields& config, WeightStore& weights, const BuildOptions& options) {
  return vision_qwen(config, weights, options, /*has_experts=*/true);
}

}  // namespace isoline::models
