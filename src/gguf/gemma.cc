#include <fmt/core.h>

#include "gguf/architectures.h"

namespace isoline::gguf {
namespace {

void read_gemma(Decoder& model) {
  model.file.copy("final_logit_softcapping", "final_logit_softcapping");
  model.names.set(
      {{"ffn_norm", "pre_feedforward_layernorm"}, {"post_ffw_norm", "post_feedforward_layernorm"}});
  model.read_sliding_rotary();
}

// A key that is one number, or one for each layer.
std::vector<size_t> by_layer(Decoder& model, const std::string& key) {
  std::vector<size_t> sizes = model.file.list<size_t>(key);
  if (sizes.size() == 1) sizes.resize(model.layers, sizes.front());
  if (sizes.size() != model.layers) model.file.reject(key, "must have a value for each layer");
  return sizes;
}

// The pairs that stay still have a huge divisor.
double turned_share(const Tensor& tensor) {
  const std::vector<float> divisors = tensor.values(1);
  const auto still = std::ranges::find_if(divisors, [](float each) { return each != 1; });
  if (!std::all_of(still, divisors.end(), [](float each) { return each >= 1e29F; }))
    tensor.reject("is not that of a proportional rotary");
  // Half a pair more, since the share is multiplied out and rounded down.
  const double turned = static_cast<double>(still - divisors.begin()) + 0.5;
  return std::min(turned / static_cast<double>(divisors.size()), 1.0);
}

void read_gemma4_layers(Decoder& model) {
  Import& file = model.file;
  Json& config = model.config;
  const char* pattern = "attention.sliding_window_pattern";
  const std::vector<bool> slides = file.list<bool>(pattern);
  if (slides.size() != model.layers || slides.back())
    file.reject(pattern, "must have a value for each layer, and end with false");
  const std::vector<size_t> kv_heads = by_layer(model, "attention.head_count_kv");
  const std::vector<size_t> widths = by_layer(model, "feed_forward_length");
  const size_t sliding_size = file.size("attention.key_length_swa");
  config.update({{"head_dim", sliding_size},
                 {"num_key_value_heads", kv_heads.front()},
                 {"intermediate_size", widths.front()},
                 {"use_double_wide_mlp", widths.back() != widths.front()}});
  for (size_t i = 0; i < model.layers; ++i) {
    config["layer_types"].push_back(slides[i] ? "sliding_attention" : "full_attention");
    config["per_layer_config"][std::to_string(i)] = {
        {"head_dim", slides[i] ? sliding_size : model.head_size},
        {"num_key_value_heads", kv_heads[i]}};
    const auto has = [&](const char* name) {
      return file.has_tensor(fmt::format("blk.{}.{}.weight", i, name));
    };
    if (has("attn_k") && !has("attn_v")) config["attention_k_eq_v"] = true;
  }
  for (const auto& [key, size] : {std::pair("rope.dimension_count", model.head_size),
                                  {"rope.dimension_count_swa", sliding_size}}) {
    if (file.size(key, size) != size) file.reject(key, "must be the size of a head");
  }
  file.ignore({"attention.value_length_swa"});
}

}  // namespace

const char* gemma3(Decoder& model) {
  model.split_fused_attention();
  model.read_partial_rotary();
  read_gemma(model);
  model.lower_norms();
  // The file does not say. Only the model of 27B, which has this depth, differs from its heads.
  constexpr size_t kLayersOf27B = 62;
  Json& config = model.config;
  config["query_pre_attn_scalar"] =
      model.layers == kLayersOf27B ? model.hidden_size / model.heads : model.head_size;
  model.file.copy("attention.sliding_window_pattern", "sliding_window_pattern");
  if (config["sliding_window"].is_null())
    config.update({{"sliding_window", 1}, {"sliding_window_pattern", 1}});
  return "gemma3_text";
}

const char* gemma4(Decoder& model) {
  Import& file = model.file;
  Json& config = model.config;
  model.rotary()["partial_rotary_factor"] = turned_share(file.tensor("rope_freqs.weight"));
  model.rotary()["rope_type"] = "proportional";
  file.take("rope_freqs.weight");
  read_gemma(model);
  read_gemma4_layers(model);
  file.copy("attention.shared_kv_layers", "num_kv_shared_layers");
  config["hidden_size_per_layer_input"] =
      file.get<size_t>("embedding_length_per_layer_input").value_or(0);
  // The file does not say. Of the published models, only those with such inputs are wholly causal.
  if (config["hidden_size_per_layer_input"] == 0) config["use_bidirectional_attention"] = "vision";
  config["vocab_size_per_layer_input"] = file.tensor("token_embd.weight").rows();
  config["enable_moe_block"] = model.names.experts > 0;
  file.copy("expert_used_count", "top_k_experts");
  file.ignore({"expert_feed_forward_length"});

  model.names.outside_layers.insert({{"per_layer_token_embd", "model.embed_tokens_per_layer"},
                                     {"per_layer_model_proj", "model.per_layer_model_projection"},
                                     {"per_layer_proj_norm", "model.per_layer_projection_norm"}});
  model.names.set({{"layer_output_scale.weight", "layer_scalar"},
                   {"inp_gate", "per_layer_input_gate"},
                   {"proj", "per_layer_projection"},
                   {"post_norm", "post_per_layer_input_norm"},
                   {"pre_ffw_norm_2", "pre_feedforward_layernorm_2"},
                   {"post_ffw_norm_1", "post_feedforward_layernorm_1"},
                   {"post_ffw_norm_2", "post_feedforward_layernorm_2"},
                   {"ffn_gate_inp", "router.proj"},
                   {"ffn_gate_inp.scale", "router.scale"},
                   {"ffn_down_exps.scale", "router.per_expert_scale"},
                   {"ffn_gate_exps", "experts.{}.gate_proj"},
                   {"ffn_up_exps", "experts.{}.up_proj"},
                   {"ffn_down_exps", "experts.{}.down_proj"},
                   {"ffn_gate_up_exps", "experts.{}.gate_up_proj"}});
  return "gemma4_text";
}

}  // namespace isoline::gguf
