// The families with latent attention.

#include <fmt/core.h>

#include "gguf/architectures.h"

namespace isoline::gguf {
namespace {

using checkpoint::Weight;

// The converter cuts kv_b_proj into each head's keys, transposed, and its values. The backends take
// that matrix only in floats, so joining them again loses nothing.
Weight joined_heads(std::string name, const Tensor& keys, const Tensor& values, size_t heads) {
  const size_t rank = values.columns();
  if (keys.rows() != heads * rank || values.rows() % heads != 0)
    keys.reject("does not fit the heads and their values");
  const size_t key_size = keys.columns();
  const size_t value_size = values.rows() / heads;
  const size_t size = key_size + value_size;
  const bool are_alike = !keys.type().format && &keys.type() == &values.type();
  const DType dtype = are_alike ? keys.type().dtype : DType::kF32;
  const auto read = [=, k = keys.weight(name), v = values.weight(name)](size_t first,
                                                                        std::span<std::byte> out) {
    Matrix rows(out.size() / size_of(dtype) / rank, rank);
    std::optional<Matrix> transposed;
    for (size_t i = 0, row = first / rank; i < rows.rows(); ++i, ++row) {
      const size_t head = row / size;
      if (row % size >= key_size) {
        const Matrix own = v.read_rows(head * value_size + row % size - key_size, 1);
        std::ranges::copy(own.values(), rows.row(i).begin());
        continue;
      }
      if (!transposed || row % size == 0) transposed = k.read_rows(head * rank, rank);
      for (size_t j = 0; j < rank; ++j) rows.row(i)[j] = transposed->row(j)[row % size];
    }
    narrow(rows.values(), dtype, out.data());
  };
  return {std::move(name), dtype, heads * size, rank, read};
}

}  // namespace

const char* deepseek2(Decoder& model) {
  Import& file = model.file;
  Json& config = model.config;
  model.read_grouped_experts();
  // Older files of DeepSeek V3 and R1 leave out their groups of experts.
  if (!file.has("expert_group_count") && model.names.experts == 256 &&
      config["scoring_func"] == "sigmoid") {
    config.update({{"n_group", 8U}, {"topk_group", 4U}});
  }
  // Older files have the heads' sizes under the usual keys, and kv_b_proj whole.
  const size_t turned = file.size("rope.dimension_count");
  const size_t key_size = file.size("attention.key_length_mla", model.head_size);
  if (turned >= key_size) file.reject("rope.dimension_count", "must be less than a head");
  const size_t query_rank = file.get<size_t>("attention.q_lora_rank").value_or(0);
  config.erase("head_dim");
  config.update({{"num_key_value_heads", model.heads},
                 {"q_lora_rank", query_rank > 0 ? Json(query_rank) : Json()},
                 {"kv_lora_rank", file.size("attention.kv_lora_rank")},
                 {"qk_rope_head_dim", turned},
                 {"qk_nope_head_dim", key_size - turned},
                 {"v_head_dim",
                  file.size("attention.value_length_mla", file.size("attention.value_length"))}});
  if (const auto tenth = file.get<double>("rope.scaling.yarn_log_multiplier")) {
    model.rotary()["mscale_all_dim"] = *tenth * 10;
    model.rotary()["mscale"] = *tenth * 10;
  }
  if (const auto length = file.get<size_t>("attention.temperature_length");
      length && *length != model.rotary().value("original_max_position_embeddings", Json())) {
    file.reject("attention.temperature_length", "must be the original context length");
  }

  model.names.set({{"attn_q_a", "self_attn.q_a_proj"},
                   {"attn_q_a_norm", "self_attn.q_a_layernorm"},
                   {"attn_q_b", "self_attn.q_b_proj"},
                   {"attn_kv_a_mqa", "self_attn.kv_a_proj_with_mqa"},
                   {"attn_kv_a_norm", "self_attn.kv_a_layernorm"},
                   {"attn_kv_b", "self_attn.kv_b_proj"}});
  file.replace_in_layers("attn_k_b.weight", [&](const std::string& layer, const Tensor& keys) {
    const Tensor values = file.tensor(layer + "attn_v_b.weight");
    file.take(layer + "attn_v_b.weight");
    if (file.has_tensor(layer + "attn_kv_b.weight")) return;
    const std::string name = fmt::format("{}{}.self_attn.kv_b_proj.weight", model.names.layers,
                                         LayerTensor::parse(layer)->layer);
    file.catalog.weights.emplace(name, joined_heads(name, keys, values, model.heads));
  });
  return config["scoring_func"] == "sigmoid" ? "deepseek_v3" : "mistral4";
}

// Its converter loses the gain of late queries. This is the published model's.
const char* mistral4(Decoder& model) {
  if (model.rotary().contains("original_max_position_embeddings"))
    model.rotary().emplace("llama_4_scaling_beta", 0.1);
  return deepseek2(model);
}

}  // namespace isoline::gguf
