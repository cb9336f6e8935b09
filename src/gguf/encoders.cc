// BERT and its kin, and the heads that classify.

#include <cstring>

#include "gguf/architectures.h"

namespace isoline::gguf {
namespace {

constexpr const char* kLabelsKey = "classifier.output_labels";
constexpr const char* kOutput = "cls.output.weight";

// Embedders have labels too, which their configs had by default.
void read_head(Decoder& model, const std::string& family) {
  Import& file = model.file;
  const std::vector<std::string> labels = file.list<std::string>(kLabelsKey);
  if (!file.has_tensor(kOutput)) return;
  model.config["architectures"] = Json::array({family + "ForSequenceClassification"});
  model.config["num_labels"] = file.tensor(kOutput).rows();
  for (size_t i = 0; i < labels.size(); ++i)
    model.config["id2label"][std::to_string(i)] = labels[i];
}

const char* distilbert(Decoder& model) {
  model.config.update(
      {{"dim", model.hidden_size}, {"n_layers", model.layers}, {"n_heads", model.heads}});
  model.file.copy("feed_forward_length", "hidden_dim");
  model.names.layers = "transformer.layer.";
  model.names.outside_layers["cls"] = "pre_classifier";
  model.names.in_layers = {{"attn_q", "attention.q_lin"},
                           {"attn_k", "attention.k_lin"},
                           {"attn_v", "attention.v_lin"},
                           {"attn_output", "attention.out_lin"},
                           {"attn_output_norm", "sa_layer_norm"},
                           {"ffn_up", "ffn.lin1"},
                           {"ffn_down", "ffn.lin2"},
                           {"layer_output_norm", "output_layer_norm"}};
  return "distilbert";
}

}  // namespace

// RoBERTa's positions are cut to start at 0, which leaves it a BERT.
const char* bert(Decoder& model) {
  Import& file = model.file;
  if (file.has_tensor("cls.weight") != file.has_tensor(kOutput)) {
    file.tensor(file.has_tensor(kOutput) ? kOutput : "cls.weight")
        .reject(
            "is half of a classifier, since the converter drops BERT's pooler; serve the "
            "original model");
  }
  read_head(model, "Bert");
  file.copy("attention.layer_norm_epsilon", "layer_norm_eps");
  model.config["max_position_embeddings"] = file.tensor("position_embd.weight").rows();
  model.split_fused_attention();
  model.names = {{{"token_embd", "embeddings.word_embeddings"},
                  {"token_types", "embeddings.token_type_embeddings"},
                  {"position_embd", "embeddings.position_embeddings"},
                  {"token_embd_norm", "embeddings.LayerNorm"},
                  {"cls", "pooler.dense"},
                  {"cls.output", "classifier"}},
                 {{"attn_q", "attention.self.query"},
                  {"attn_k", "attention.self.key"},
                  {"attn_v", "attention.self.value"},
                  {"attn_output", "attention.output.dense"},
                  {"attn_output_norm", "attention.output.LayerNorm"},
                  {"ffn_up", "intermediate.dense"},
                  {"ffn_down", "output.dense"},
                  {"layer_output_norm", "output.LayerNorm"}}};
  if (!file.has_tensor("token_types.weight")) return distilbert(model);
  model.config["type_vocab_size"] = file.tensor("token_types.weight").rows();
  model.names.layers = "encoder.layer.";
  return "bert";
}

const char* modernbert(Decoder& model) {
  Import& file = model.file;
  Json& config = model.config;
  read_head(model, "ModernBert");
  model.read_sliding_rotary();
  config["local_attention"] = file.size("attention.sliding_window");
  config.erase("sliding_window");
  file.copy("attention.sliding_window_pattern", "global_attn_every_n_layers");
  file.copy("attention.layer_norm_epsilon", "norm_eps");
  file.copy("attention.layer_norm_rms_epsilon", "norm_eps");
  file.copy("hidden_activation", "hidden_activation");
  file.copy("classifier.activation", "classifier_activation");
  config["norm_bias"] = file.has_tensor("token_embd_norm.bias");
  config["classifier_bias"] = file.has_tensor("cls.bias");
  const size_t pooling = file.size("classifier.pooling_type", 1);
  if (pooling > 2) file.reject("classifier.pooling_type", "must be the mean or the first token");
  config["classifier_pooling"] = pooling == 1 ? "mean" : "cls";
  model.names = {{{"token_embd", "embeddings.tok_embeddings"},
                  {"token_embd_norm", "embeddings.norm"},
                  {"output_norm", "final_norm"},
                  {"cls", "head.dense"},
                  {"cls.norm", "head.norm"},
                  {"cls.output", "classifier"}},
                 {{"attn_norm", "attn_norm"},
                  {"attn_qkv", "attn.Wqkv"},
                  {"attn_output", "attn.Wo"},
                  {"ffn_norm", "mlp_norm"},
                  {"ffn_up", "mlp.Wi"},
                  {"ffn_down", "mlp.Wo"}}};
  model.names.layers = "layers.";
  return "modernbert";
}

// The converter keeps the head's rows for "yes" and "no". Their softmax is the sigmoid of their
// difference.
void read_qwen3_reranker(Decoder& model) {
  Import& file = model.file;
  const std::optional<Tensor> rows = file.take(kOutput);
  if (!rows) return;
  if (file.list<std::string>(kLabelsKey) != std::vector<std::string>{"yes", "no"} ||
      rows->rows() != 2)
    file.reject(kLabelsKey, "must be yes and no, with a row for each");
  model.config.update({{"architectures", Json::array({"Qwen3ForSequenceClassification"})},
                       {"id2label", Json::object({{"0", "yes"}})},
                       {"is_original_qwen3_reranker", true}});
  const auto read = [both = rows->weight(kOutput)](size_t /*first*/, std::span<std::byte> out) {
    Matrix values = both.read_rows(0, 2);
    std::ranges::transform(values.row(0), values.row(1), values.row(0).begin(), std::minus());
    std::memcpy(out.data(), values.row(0).data(), out.size());
  };
  const std::string name = "score.weight";
  file.catalog.weights.try_emplace(name, name, DType::kF32, 1, rows->columns(), read);
}

}  // namespace isoline::gguf
