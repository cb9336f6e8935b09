#include "base/json.h"
#include "models/blocks/attention.h"
#include "models/blocks/language_model.h"
#include "models/vision/encoders.h"

namespace isoline::models {

Model gemma3(const JsonFields& whole, WeightStore& weights, const BuildOptions& options) {
  LanguageModel net(whole, weights, options, {.norm_offset = 1, .defaults = R"({
      "vocab_size": 262208, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26,
      "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "sliding_window": 4096,
      "max_position_embeddings": 131072, "query_pre_attn_scalar": 256, "tie_word_embeddings": true})"});
  net.activation = read_activation(net.config, "hidden_activation", "gelu_pytorch_tanh");
  if (net.config.has("final_logit_softcapping")) {
    net.logit_cap = positive(net.config, "final_logit_softcapping");
    // transformers' class with an encoder would ignore it, and vLLM's would not.
    if (whole.has("text_config")) net.config.reject("final_logit_softcapping", "must be null");
  }
  if (net.config.has("attn_logit_softcapping"))
    net.config.reject("attn_logit_softcapping", "is not supported");
  const std::vector<std::string> modules{"vision_tower", "multi_modal_projector"};
  const bool sees = has_encoder(whole, weights, modules);

  // EmbeddingGemma attends both ways, with half of the window on each side.
  const bool is_causal = !net.config.get("use_bidirectional_attention", false);
  const JsonFields config =
      is_causal ? net.config
                : net.config.with("use_bidirectional_attention", false).with("is_causal", false);
  const size_t stated = dimension(config, "sliding_window");
  const size_t window = is_causal ? stated : stated / 2 + 1;
  const bool bias = config.get("attention_bias", false);
  const Attention::Style style{.qkv_bias = bias,
                               .output_bias = bias,
                               .qk_norm = true,
                               .sees_whole_images = sees && is_causal,
                               .slides_both_ways = !is_causal,
                               .scale = 1 / std::sqrt(positive(config, "query_pre_attn_scalar")),
                               .rotary{.stretches = false}};
  const Attention global(for_layer_type(config, false, "rope_theta", 1e6), style);
  const Attention local(
      for_layer_type(config.with("rope_scaling", nullptr), true, "rope_local_base_freq", 1e4),
      style);
  const std::vector<bool> slides =
      sliding_layers(config, net.layers, dimension(config, "sliding_window_pattern", 6));

  ValueId x = net.embed(sees ? vision::gemma3_encoder(whole, weights, net.hidden_size) : nullptr,
                        std::sqrt(static_cast<double>(net.hidden_size)));
  for (size_t i = 0; i < net.layers; ++i) {
    const std::string layer = net.start_layer(i);
    ValueId y = net.norm(layer + "input_layernorm", x);
    y = slides[i] ? local(net, layer + "self_attn", y, window)
                  : global(net, layer + "self_attn", y);
    x = net.residual(layer + "self_attn", x, net.norm(layer + "post_attention_layernorm", y));
    y = net.norm(layer + "pre_feedforward_layernorm", x);
    y = net.gated_mlp(layer + "mlp", y, dimension(config, "intermediate_size"));
    x = net.residual(layer + "mlp", x, net.norm(layer + "post_feedforward_layernorm", y));
  }
  Model model = net.finish(x, global.positions);
  model.encoder_modules = modules;
  return model;
}

}  // namespace isoline::models
