#include "gguf/weight_names.h"

#include <fmt/core.h>

#include "base/strings.h"

namespace isoline::gguf {
namespace {

constexpr size_t kMaxWeights = size_t{1} << 20U;

std::optional<std::string> renamed(const Names& names, std::string_view name) {
  if (const auto whole = names.find(name); whole != names.end()) return whole->second;
  const size_t dot = std::min(name.rfind('.'), name.size());
  const auto module = names.find(name.substr(0, dot));
  if (module == names.end()) return std::nullopt;
  return module->second + std::string(name.substr(dot));
}

std::optional<std::string> in_layer(const WeightNames& names, const LayerTensor& tensor) {
  static const Names kMtp{{"nextn.eh_proj", "mtp.fc"},
                          {"nextn.enorm", "mtp.pre_fc_norm_embedding"},
                          {"nextn.hnorm", "mtp.pre_fc_norm_hidden"},
                          {"nextn.shared_head_norm", "mtp.norm"}};
  const bool is_mtp = names.first_mtp_layer && tensor.layer >= *names.first_mtp_layer;
  if (const auto own = renamed(kMtp, tensor.rest); own && is_mtp) return own;
  const std::optional<std::string> rest = tensor.rest.starts_with("nextn.")
                                              ? replace_all(tensor.rest, "nextn.", "")
                                              : renamed(names.in_layers, tensor.rest);
  if (!rest) return std::nullopt;
  return is_mtp ? fmt::format("mtp.layers.{}.{}", tensor.layer - *names.first_mtp_layer, *rest)
                : fmt::format("{}{}.{}", names.layers, tensor.layer, *rest);
}

}  // namespace

WeightNames WeightNames::usual() {
  return {
      {{"token_embd", "model.embed_tokens"}, {"output_norm", "model.norm"}, {"output", "lm_head"}},
      {{"attn_norm", "input_layernorm"},
       {"attn_q", "self_attn.q_proj"},
       {"attn_k", "self_attn.k_proj"},
       {"attn_v", "self_attn.v_proj"},
       {"attn_output", "self_attn.o_proj"},
       {"attn_q_norm", "self_attn.q_norm"},
       {"attn_k_norm", "self_attn.k_norm"},
       {"attn_sinks.weight", "self_attn.sinks"},
       {"post_attention_norm", "post_attention_layernorm"},
       {"ffn_norm", "post_attention_layernorm"},
       {"ffn_gate", "mlp.gate_proj"},
       {"ffn_up", "mlp.up_proj"},
       {"ffn_down", "mlp.down_proj"},
       {"ffn_gate_inp", "mlp.gate"},
       {"exp_probs_b.bias", "mlp.gate.e_score_correction_bias"},
       {"ffn_gate_exps", "mlp.experts.{}.gate_proj"},
       {"ffn_up_exps", "mlp.experts.{}.up_proj"},
       {"ffn_down_exps", "mlp.experts.{}.down_proj"},
       {"ffn_gate_up_exps", "mlp.experts.{}.gate_up_proj"},
       {"ffn_gate_shexp", "mlp.shared_experts.gate_proj"},
       {"ffn_up_shexp", "mlp.shared_experts.up_proj"},
       {"ffn_down_shexp", "mlp.shared_experts.down_proj"}}};
}

void WeightNames::set(const Names& names) {
  for (const auto& [key, value] : names) in_layers[key] = value;
}

void name_weights(Import& file, const WeightNames& names) {
  std::map<std::string, checkpoint::Weight>& weights = file.catalog.weights;
  const auto add = [&](const std::string& name, const Tensor& tensor) {
    if (!weights.emplace(name, tensor.weight(name)).second)
      tensor.reject(fmt::format("holds {}, and so does another", name));
    if (weights.size() > kMaxWeights)
      tensor.reject(fmt::format("makes more than {} weights", kMaxWeights));
  };
  for (const auto& [stored, tensor] : std::exchange(file.tensors, {})) {
    const auto parsed = LayerTensor::parse(stored, names.layer_start);
    const std::string name =
        (parsed ? in_layer(names, *parsed) : renamed(names.outside_layers, stored))
            .value_or(stored);
    if (name.find("{}") == name.npos || names.experts == 0) {
      add(name, tensor);
      continue;
    }
    for (size_t i = 0; i < names.experts; ++i) {
      const std::string own = replace_all(name, "{}", std::to_string(i));
      const Tensor expert = tensor.unstack(i, names.experts);
      if (!has_dotted_part(own, "gate_up_proj")) {
        add(own, expert);
        continue;
      }
      const size_t half = expert.outputs() / 2;
      add(replace_all(own, "gate_up_proj", "gate_proj"), expert.slice(0, half));
      add(replace_all(own, "gate_up_proj", "up_proj"), expert.slice(half, expert.outputs() - half));
    }
  }
}

}  // namespace isoline::gguf
