#include "gguf/decoder.h"

namespace isoline::gguf {

Decoder::Decoder(Import& import)
    : file(import),
      config(import.config),
      layers(file.size("block_count")),
      hidden_size(file.size("embedding_length")),
      heads(file.size("attention.head_count")),
      head_size(file.size("attention.key_length", hidden_size / heads)) {
  const size_t mtp_layers = file.get<size_t>("nextn_predict_layers").value_or(0);
  if (mtp_layers >= layers) file.reject("nextn_predict_layers", "leaves no other layer");
  layers -= mtp_layers;
  if (layers > file.tensors.size()) file.reject("block_count", "is more than there are tensors");

  config = {
      {"vocab_size", file.tensor("token_embd.weight").rows()},
      {"num_hidden_layers", layers},
      {"hidden_size", hidden_size},
      {"num_attention_heads", heads},
      {"num_key_value_heads", heads},
      {"head_dim", head_size},
      {"tie_word_embeddings", !file.has_tensor("output.weight")},
      {"attention_bias", file.has_in_layers("attn_q.bias") || file.has_in_layers("attn_qkv.bias")}};
  if (file.has_in_layers("ffn_down.bias")) config["mlp_bias"] = true;
  file.copy("context_length", "max_position_embeddings");
  file.copy("feed_forward_length", "intermediate_size");
  file.copy("attention.head_count_kv", "num_key_value_heads");
  file.copy("attention.layer_norm_rms_epsilon", "rms_norm_eps");
  file.copy("attention.causal", "is_causal");
  const size_t window = file.get<size_t>("attention.sliding_window").value_or(0);
  config["sliding_window"] = window > 0 ? Json(window) : Json();
  // The tensors' shapes say the first two.
  file.ignore({"vocab_size", "attention.value_length", "pooling_type"});
  read_rotary();
  read_experts();
}

void Decoder::read_rotary() {
  Json& rope = rotary() = {{"rope_type", "default"}, {"rope_theta", 10'000.0}};
  file.copy("rope.freq_base", rope, "rope_theta");
  file.copy("rope.scaling.original_context_length", rope, "original_max_position_embeddings");
  file.copy("attention.temperature_scale", rope, "llama_4_scaling_beta");
  file.ignore({"rope.scaling.finetuned"});
  // Without a type, llama.cpp takes a factor to be linear.
  const double factor = file.get<double>("rope.scaling.factor").value_or(0);
  const std::string type = file.get<std::string>("rope.scaling.type").value_or("linear");
  if (type != "none" && type != "longrope" && factor != 0) {
    rope["rope_type"] = type;
    rope["factor"] = factor;
  }
  file.copy("rope.scaling.yarn_beta_fast", rope, "beta_fast");
  file.copy("rope.scaling.yarn_beta_slow", rope, "beta_slow");
  file.copy("rope.scaling.yarn_attn_factor", rope, "attention_factor");
  file.copy("rope.scaling.yarn_truncate", rope, "truncate");
  if (file.get<double>("rope.scaling.yarn_ext_factor").value_or(1) != 1)
    file.reject("rope.scaling.yarn_ext_factor", "must be 1");
}

void Decoder::read_experts() {
  const bool has_experts = file.get<size_t>("expert_count").value_or(0) > 0;
  file.ignore({"expert_used_count"});
  if (!has_experts) return;
  config["num_experts"] = names.experts = file.size("expert_count");
  file.copy("expert_used_count", "num_experts_per_tok");
  file.copy("expert_feed_forward_length", "moe_intermediate_size");
}

void Decoder::read_partial_rotary() {
  const size_t turned = file.size("rope.dimension_count", head_size);
  if (turned == head_size) return;
  rotary()["partial_rotary_factor"] = static_cast<double>(turned) / static_cast<double>(head_size);
}

void Decoder::read_rotary_sections() {
  std::vector<size_t> sections = file.list<size_t>("rope.dimension_sections");
  if (sections.size() == 4 && sections.back() == 0) sections.pop_back();
  rotary()["mrope_section"] = sections;
}

void Decoder::read_sliding_rotary() {
  Json sliding{{"rope_type", "default"}, {"rope_theta", 10'000.0}};
  file.copy("rope.freq_base_swa", sliding, "rope_theta");
  rotary() = {{"full_attention", rotary()}, {"sliding_attention", sliding}};
}

void Decoder::unpermute_heads() {
  if (head_size % 2 != 0) file.reject("attention.key_length", "must be even");
  const auto halves = [&](const Tensor& tensor) {
    Order order(tensor.outputs());
    for (size_t i = 0; i < order.size(); ++i) {
      const size_t within = i % head_size;
      order[i] = i - within + within % (head_size / 2) * 2 + within / (head_size / 2);
    }
    return tensor.select(std::move(order));
  };
  for (const char* name : {"attn_q.weight", "attn_q.bias", "attn_k.weight", "attn_k.bias"})
    file.change_in_layers(name, halves);
}

void Decoder::split_fused_attention() {
  for (const std::string kind : {".weight", ".bias"}) {
    file.replace_in_layers("attn_qkv" + kind, [&](const std::string& layer, const Tensor& all) {
      const size_t queries = heads * head_size;
      const size_t keys = file.size("attention.head_count_kv", heads) * head_size;
      file.add(layer + "attn_q" += kind, all.slice(0, queries));
      file.add(layer + "attn_k" += kind, all.slice(queries, keys));
      file.add(layer + "attn_v" += kind, all.slice(queries + keys, all.outputs() - queries - keys));
    });
  }
}

void Decoder::lower_norms(std::string_view exception) {
  for (auto& [name, tensor] : file.tensors) {
    if (name.ends_with("norm.weight") && (exception.empty() || !name.ends_with(exception)))
      tensor = lowered_gains(tensor);
  }
}

void Decoder::read_grouped_experts() {
  config["n_routed_experts"] = names.experts;
  config["first_k_dense_replace"] = file.get<size_t>("leading_dense_block_count").value_or(0);
  config["n_shared_experts"] = file.get<size_t>("expert_shared_count").value_or(0);
  config["routed_scaling_factor"] = file.get<double>("expert_weights_scale").value_or(1);
  config["norm_topk_prob"] = file.get<bool>("expert_weights_norm").value_or(false);
  config["n_group"] = std::max<size_t>(file.get<size_t>("expert_group_count").value_or(1), 1);
  config["topk_group"] =
      std::max<size_t>(file.get<size_t>("expert_group_used_count").value_or(1), 1);
  // Where the file does not say, only a sigmoid's scores have a bias.
  constexpr size_t kSoftmax = 1;
  constexpr size_t kSigmoid = 2;
  const size_t gating =
      file.size("expert_gating_func", file.has_in_layers("exp_probs_b.bias") ? kSigmoid : kSoftmax);
  if (gating > kSigmoid) file.reject("expert_gating_func", "must be softmax or sigmoid");
  config["scoring_func"] = gating == kSigmoid ? "sigmoid" : "softmax";
}

}  // namespace isoline::gguf
