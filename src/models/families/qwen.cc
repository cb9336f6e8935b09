#include "models/blocks/attention.h"
#include "models/blocks/language_model.h"

namespace isoline::models {
namespace {

Model dense_qwen(LanguageModel net, const Attention::Style& style) {
  const Attention attention(net.config, style);
  const std::vector<Attention::Window> windows = sliding_windows(net.config, net.layers);

  ValueId x = net.embed();
  for (size_t i = 0; i < net.layers; ++i) {
    const std::string layer = net.start_layer(i);
    ValueId y = net.norm(layer + "input_layernorm", x);
    x = net.residual(layer + "self_attn", x, attention(net, layer + "self_attn", y, windows[i]));
    y = net.norm(layer + "post_attention_layernorm", x);
    x = net.residual(layer + "mlp", x, net.mlp(layer + "mlp", y));
  }
  return net.finish(x, attention.positions);
}

}  // namespace

Model qwen2(const JsonFields& config, WeightStore& weights, const BuildOptions& options) {
  return dense_qwen({config, weights, options, {}}, {.qkv_bias = true});
}

Model qwen3(const JsonFields& config, WeightStore& weights, const BuildOptions& options) {
  const bool bias = config.get("attention_bias", false);
  return dense_qwen({config, weights, options, {}},
                    {.head_size = 128, .qkv_bias = bias, .output_bias = bias, .qk_norm = true});
}

}  // namespace isoline::models
