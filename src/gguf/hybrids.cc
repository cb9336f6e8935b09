// Qwen3-Next, Qwen3.5 and Qwen4-Exp.

#include <fmt/core.h>

#include <numeric>

#include "base/portable_math.h"
#include "gguf/architectures.h"

namespace isoline::gguf {
namespace {

struct DeltaSizes {
  explicit DeltaSizes(Import& file)
      : key_heads(file.size("ssm.group_count")),
        value_heads(file.size("ssm.time_step_rank")),
        key_size(file.size("ssm.state_size")),
        value_size(file.size("ssm.inner_size") / value_heads) {
    if (value_heads % key_heads != 0) file.reject("ssm.group_count", "must divide the value heads");
  }

  size_t values_per_key() const { return value_heads / key_heads; }

  size_t key_heads;
  size_t value_heads;
  size_t key_size;
  size_t value_size;
};

void read_hybrid(Decoder& model, const DeltaSizes& sizes) {
  Import& file = model.file;
  Json& config = model.config;
  config.update({{"linear_num_key_heads", sizes.key_heads},
                 {"linear_num_value_heads", sizes.value_heads},
                 {"linear_key_head_dim", sizes.key_size},
                 {"linear_value_head_dim", sizes.value_size}});
  file.copy("ssm.conv_kernel", "linear_conv_kernel_dim");
  file.copy("expert_shared_feed_forward_length", "shared_expert_intermediate_size");
  file.ignore({"full_attention_interval", "attention.recurrent_layers"});
  for (size_t i = 0; i < model.layers; ++i) {
    const bool is_recurrent = file.has_tensor(fmt::format("blk.{}.ssm_a", i));
    config["layer_types"].push_back(is_recurrent ? "linear_attention" : "full_attention");
  }
  model.rotary()["partial_rotary_factor"] = 1.0;
  model.read_partial_rotary();
  model.lower_norms("ssm_norm.weight");
  file.change_in_layers("ssm_a", [](const Tensor& rates) {
    return rates.with_values([](float rate) { return static_cast<float>(portable::log(-rate)); });
  });
  model.names.first_mtp_layer = model.layers;
  model.names.set({{"attn_qkv", "linear_attn.in_proj_qkv"},
                   {"attn_gate", "linear_attn.in_proj_z"},
                   {"ssm_beta", "linear_attn.in_proj_b"},
                   {"ssm_alpha", "linear_attn.in_proj_a"},
                   {"ssm_in", "linear_attn.in_proj_qkvz"},
                   {"ssm_ba", "linear_attn.in_proj_ba"},
                   {"ssm_conv1d", "linear_attn.conv1d"},
                   {"ssm_a", "linear_attn.A_log"},
                   {"ssm_dt.bias", "linear_attn.dt_bias"},
                   {"ssm_norm", "linear_attn.norm"},
                   {"ssm_out", "linear_attn.out_proj"},
                   {"ffn_gate_inp_shexp", "mlp.shared_expert_gate"},
                   {"ffn_gate_shexp", "mlp.shared_expert.gate_proj"},
                   {"ffn_up_shexp", "mlp.shared_expert.up_proj"},
                   {"ffn_down_shexp", "mlp.shared_expert.down_proj"}});
}

// Parts the last `count` outputs of each layer's `both` from those before them.
void split_in_two(Import& file, const char* both, const char* first, const char* second,
                  size_t count) {
  file.replace_in_layers(both, [&](const std::string& layer, const Tensor& tensor) {
    const size_t cut = tensor.outputs() - std::min(count, tensor.outputs());
    file.add(layer + first, tensor.slice(0, cut));
    file.add(layer + second, tensor.slice(cut, count));
  });
}

// The value heads are the last of `all` elements, with `size` each. The file has the first one of
// every key head, then the second ones, and so on; transformers has each key head's together.
Order grouped_heads(const Tensor& tensor, size_t all, const DeltaSizes& sizes, size_t size) {
  if (sizes.value_heads * size > all) tensor.reject("is too small for the value heads");
  Order order = checkpoint::consecutive_rows(0, all);
  const size_t first = all - sizes.value_heads * size;
  for (size_t i = 0; i < all - first; ++i) {
    const size_t head = i / size;
    const size_t stored =
        head % sizes.values_per_key() * sizes.key_heads + head / sizes.values_per_key();
    order[first + i] = first + stored * size + i % size;
  }
  return order;
}

void read_hyper_connections(Decoder& model) {
  Import& file = model.file;
  const size_t streams = file.size("hyper_connection.count");
  model.config["hc_count"] = streams;
  file.copy("hyper_connection.low_rank", "hc_lowrank");
  const auto name = [](Names& names, const std::string& stored, const std::string& module) {
    names.insert({{stored + "_norm", module + ".hc_norm"},
                  {stored + "_down", module + ".input_mix_weight_down"},
                  {stored + "_up", module + ".input_mix_weight_up"},
                  {stored + "_inject", module + ".block_inject_weight"}});
  };
  name(model.names.outside_layers, "output_hc", "model.hyper_connection_mixer");
  name(model.names.in_layers, "hc_attn", "attn_hyper_connection");
  name(model.names.in_layers, "hc_ffn", "mlp_hyper_connection");
  split_in_two(file, "hc_attn_down_inject.weight", "hc_attn_down.weight", "hc_attn_inject.weight",
               streams);
  split_in_two(file, "hc_ffn_down_inject.weight", "hc_ffn_down.weight", "hc_ffn_inject.weight",
               streams);
}

void read_ngrams(Decoder& model) {
  Import& file = model.file;
  const std::vector<size_t> layers = file.list<size_t>("ple.layers");
  if (layers.empty()) return;
  if (layers.size() > 1) file.reject("ple.layers", "must be one, since there is one table");
  const std::vector<size_t> sizes = file.list<size_t>("ple.head_vocab_sizes");
  std::vector<size_t> starts(sizes.size());
  std::exclusive_scan(sizes.begin(), sizes.end(), starts.begin(), size_t{0});
  if (sizes.empty() || file.list<size_t>("ple.head_offsets") != starts)
    file.reject("ple.head_offsets", "must put the heads end to end");

  const char* stored = "per_layer_token_embd.weight";
  const Tensor table = file.tensor(stored).slice(0, starts.back() + sizes.back());
  file.tensors.at(stored) = table;
  model.config.update({{"ple_layer_ids", Json::array({layers[0] + 1})},
                       {"ple_embed_dim", sizes.size() * table.columns()},
                       {"ngram_vocab_size_base", sizes[0]},
                       {"ngram_heads_vocab_sizes", sizes},
                       {"make_ngram_vocab_size_divisible_by", 1U},
                       {"layer_multipliers", file.list<size_t>("ple.layer_multipliers")}});
  file.copy("ple.ngram_size", "ngram_size");
  file.copy("ple.heads_per_ngram", "heads_per_ngram");
  file.copy("ple.conv_kernel", "ple_conv_kernel_size");
  file.copy("ple.eos_token_id", "eos_token_id");
  file.ignore({"ple.image_token_id", "embedding_length_per_layer_input"});

  model.names.outside_layers["per_layer_token_embd"] =
      fmt::format("model.layers.{}.ple.ple_embedding.ngram_embedding", layers[0]);
  model.names.set(
      {{"ple_key", "ple.key_proj"}, {"ple_value", "ple.value_proj"}, {"ple_conv1d", "ple.conv1d"}});
  for (const std::string norm : {"norm_key", "norm_query", "norm_conv"}) {
    model.names.in_layers["ple_" + norm] = "ple." + norm;
    file.change_in_layers("ple_" + norm + ".weight", lowered_gains);
  }
}

}  // namespace

const char* qwen3next(Decoder& model) {
  Import& file = model.file;
  const DeltaSizes sizes(file);
  read_hybrid(model, sizes);
  if (file.has_in_layers("ssm_in.weight")) return "qwen3_next";
  // The converter has parted in_proj_qkvz, and the parts may differ in type. So in_proj_ba follows.
  file.replace_in_layers("ssm_ba.weight", [&](const std::string& layer, const Tensor& both) {
    if (both.outputs() != 2 * sizes.value_heads) both.reject("does not fit the value heads");
    std::array<Order, 2> parts;
    for (size_t i = 0; i < both.outputs(); ++i) parts[i / sizes.values_per_key() % 2].push_back(i);
    file.add(layer + "ssm_beta.weight", both.select(parts[0]));
    file.add(layer + "ssm_alpha.weight", both.select(parts[1]));
  });
  return "qwen3_next";
}

const char* qwen35(Decoder& model) {
  Import& file = model.file;
  const DeltaSizes sizes(file);
  read_hybrid(model, sizes);
  model.read_rotary_sections();
  split_in_two(file, "attn_qkv_gate.weight", "attn_qkv.weight", "attn_gate.weight",
               sizes.value_heads * sizes.value_size);
  split_in_two(file, "ssm_beta_alpha.weight", "ssm_beta.weight", "ssm_alpha.weight",
               sizes.value_heads);
  const char* type = model.names.experts > 0 ? "qwen3_5_moe_text" : "qwen3_5_text";
  if (sizes.values_per_key() == 1) return type;

  const auto regroup = [&](std::initializer_list<const char*> names, size_t size) {
    for (const char* name : names) {
      file.change_in_layers(name, [&](const Tensor& tensor) {
        return tensor.select(grouped_heads(tensor, tensor.outputs(), sizes, size));
      });
    }
  };
  regroup({"attn_qkv.weight", "attn_gate.weight", "ssm_conv1d.weight"}, sizes.value_size);
  regroup({"ssm_beta.weight", "ssm_alpha.weight", "ssm_a", "ssm_dt.bias"}, 1);
  file.change_in_layers("ssm_out.weight", [&](const Tensor& tensor) {
    return tensor.with_columns(grouped_heads(tensor, tensor.columns(), sizes, sizes.value_size));
  });
  return type;
}

const char* qwen4exp(Decoder& model) {
  Import& file = model.file;
  qwen35(model);
  model.config["output_gate_type"] = "sigmoid";  // As published. The file does not say.
  read_hyper_connections(model);
  read_ngrams(model);
  file.copy("attention.indexer.top_k", "indexer_budget");
  file.ignore({"attention.indexer.head_count", "attention.indexer.key_length",
               "attention.compress_ratios"});
  for (const std::string part : {"q_proj", "k_proj", "q_norm", "k_norm"})
    model.names.in_layers["indexer." + part] = "self_attn.indexer." + part;
  return "qwen4_exp_text";
}

}  // namespace isoline::gguf
