#include "gguf/architectures.h"

#include <fmt/format.h>

namespace isoline::gguf {
namespace {

void plain_attention(Decoder& model) {
  model.split_fused_attention();
  model.read_partial_rotary();
}

// LongRoPE is the type that takes a divisor for each frequency.
void use_frequency_factors(Decoder& model, const Tensor& within, const Tensor& beyond) {
  Json& rope = model.rotary();
  if (rope.contains("factor"))
    model.file.reject("rope.scaling.factor", "does not go with a tensor of factors");
  rope["rope_type"] = "longrope";
  rope["short_factor"] = within.values(1);
  rope["long_factor"] = beyond.values(1);
  rope["attention_factor"] = model.file.get<double>("rope.scaling.attn_factor").value_or(1);
}

const char* llama(Decoder& model) {
  plain_attention(model);
  model.unpermute_heads();
  if (const auto factors = model.file.take("rope_freqs.weight")) {
    model.rotary().erase("original_max_position_embeddings");
    use_frequency_factors(model, *factors, *factors);
  }
  return model.names.experts > 0 ? "mixtral" : "llama";
}

const char* mistral3(Decoder& model) {
  llama(model);
  if (const auto weight = model.file.get<double>("rope.scaling.yarn_log_multiplier")) {
    model.rotary()["mscale"] = 1.0;
    model.rotary()["mscale_all_dim"] = *weight;
  }
  return "ministral3";
}

const char* granite(Decoder& model) {
  llama(model);
  Import& file = model.file;
  if (!file.get<bool>("rope.scaling.finetuned").value_or(true))
    file.reject("rope.scaling.finetuned", "is false, so there are no rotary positions");
  model.config["attention_multiplier"] = 1 / std::sqrt(static_cast<double>(model.head_size));
  file.copy("attention.scale", "attention_multiplier");
  file.copy("embedding_scale", "embedding_multiplier");
  file.copy("residual_scale", "residual_multiplier");
  file.copy("logit_scale", "logits_scaling");
  return "granite";
}

const char* smollm3(Decoder& model) {
  llama(model);
  for (const bool turns : model.file.list<bool>("attention.rope_pattern"))
    model.config["no_rope_layers"].push_back(turns ? 1 : 0);
  return "smollm3";
}

const char* phi3(Decoder& model) {
  model.read_partial_rotary();
  model.names.set({{"attn_qkv", "self_attn.qkv_proj"}, {"ffn_up", "mlp.gate_up_proj"}});
  if (const auto beyond = model.file.take("rope_factors_long.weight")) {
    use_frequency_factors(model, model.file.tensor("rope_factors_short.weight"), *beyond);
    model.file.take("rope_factors_short.weight");
  }
  return "phi3";
}

const char* qwen2(Decoder& model) {
  plain_attention(model);
  return "qwen2";
}

const char* qwen3(Decoder& model) {
  plain_attention(model);
  read_qwen3_reranker(model);
  if (model.names.experts == 0) return "qwen3";
  model.config["norm_topk_prob"] = true;
  model.file.ignore({"expert_shared_feed_forward_length"});
  for (size_t i = 0; i < model.layers; ++i) {
    if (model.file.has_tensor(fmt::format("blk.{}.ffn_up.weight", i)))
      model.config["mlp_only_layers"].push_back(i);
  }
  return "qwen3_moe";
}

const char* qwen3vl(Decoder& model) {
  qwen3(model);
  model.read_rotary_sections();
  model.file.ignore({"n_deepstack_layers"});
  return model.names.experts > 0 ? "qwen3_vl_moe" : "qwen3_vl";
}

const char* gpt_oss(Decoder& model) {
  plain_attention(model);
  model.names.set({{"ffn_gate_inp", "mlp.router"}});
  model.file.copy("expert_feed_forward_length", "intermediate_size");
  model.rotary().emplace("truncate", false);  // As published. Older converters leave it out.
  return "gpt_oss";
}

const char* glm4moe(Decoder& model) {
  model.split_fused_attention();
  model.rotary()["partial_rotary_factor"] = 1.0;
  model.read_partial_rotary();
  model.read_grouped_experts();
  model.config["use_qk_norm"] = model.file.has_in_layers("attn_q_norm.weight");
  return "glm4_moe";
}

const char* minimax_m2(Decoder& model) {
  model.split_fused_attention();
  model.file.copy("rope.dimension_count", "rotary_dim");
  if (model.file.size("expert_gating_func", 2) != 2)
    model.file.reject("expert_gating_func", "must be sigmoid");
  model.names.set({{"exp_probs_b.bias", "mlp.e_score_correction_bias"}});
  return "minimax_m2";
}

const char* gpt2(Decoder& model) {
  model.config.update(
      {{"n_embd", model.hidden_size}, {"n_layer", model.layers}, {"n_head", model.heads}});
  model.file.copy("context_length", "n_positions");
  model.file.copy("feed_forward_length", "n_inner");
  model.file.copy("attention.layer_norm_epsilon", "layer_norm_epsilon");
  model.names = {{{"token_embd", "transformer.wte"},
                  {"position_embd", "transformer.wpe"},
                  {"output_norm", "transformer.ln_f"},
                  {"output", "lm_head"}},
                 {{"attn_norm", "ln_1"},
                  {"attn_qkv", "attn.c_attn"},
                  {"attn_output", "attn.c_proj"},
                  {"ffn_norm", "ln_2"},
                  {"ffn_up", "mlp.c_fc"},
                  {"ffn_down", "mlp.c_proj"}}};
  model.names.layers = "transformer.h.";
  return "gpt2";
}

}  // namespace

void import_language_model(Import& file, const JsonFields& metadata) {
  static const std::map<std::string, Architecture*> kArchitectures{{"bert", bert},
                                                                   {"deepseek2", deepseek2},
                                                                   {"gemma3", gemma3},
                                                                   {"gemma4", gemma4},
                                                                   {"glm4moe", glm4moe},
                                                                   {"gpt-oss", gpt_oss},
                                                                   {"gpt2", gpt2},
                                                                   {"granite", granite},
                                                                   {"llama", llama},
                                                                   {"minimax-m2", minimax_m2},
                                                                   {"mistral3", mistral3},
                                                                   {"mistral4", mistral4},
                                                                   {"modern-bert", modernbert},
                                                                   {"phi3", phi3},
                                                                   {"qwen2", qwen2},
                                                                   {"qwen3", qwen3},
                                                                   {"qwen35", qwen35},
                                                                   {"qwen35moe", qwen35},
                                                                   {"qwen3moe", qwen3},
                                                                   {"qwen3next", qwen3next},
                                                                   {"qwen3vl", qwen3vl},
                                                                   {"qwen3vlmoe", qwen3vl},
                                                                   {"qwen4exp", qwen4exp},
                                                                   {"smollm3", smollm3}};
  const char* key = "general.architecture";
  const auto name = metadata.require<std::string>(key);
  if (name == "clip")
    metadata.reject(key, "is 'clip': this is a vision tower; name its language model's file");
  if (metadata.get<std::string>("general.type") == "adapter")
    metadata.reject("general.type", "is 'adapter'; only PEFT's adapters are read");
  if (!kArchitectures.contains(name)) {
    std::vector<std::string_view> known;
    known.reserve(kArchitectures.size());
    for (const auto& [each, architecture] : kArchitectures) known.push_back(each);
    metadata.reject(key, fmt::format("is '{}'; in GGUF, the supported architectures are {}", name,
                                     fmt::join(known, ", ")));
  }
  Decoder model(file);
  const char* type = kArchitectures.at(name)(model);
  file.config["model_type"] = type;
  file.check_keys();
  name_weights(file, model.names);
}

}  // namespace isoline::gguf
