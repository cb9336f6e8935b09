#include "models/blocks/language_model.h"

#include <cmath>

#include "base/log.h"

namespace isoline::models {
namespace {

using Role = checkpoint::Module::Role;

constexpr const char* kHead = "lm_head";

// The config and the tensors need not agree on whether there is a wrapper.
std::string prefix_of(bool config_is_wrapped, const WeightStore& weights) {
  if (weights.has_matrix("model.embed_tokens")) return "model.";
  const bool wrapped = config_is_wrapped || weights.has_matrix("model.language_model.embed_tokens");
  return wrapped ? "model.language_model." : "model.";
}

}  // namespace

LanguageModel::LanguageModel(const JsonFields& whole_config, WeightStore& store,
                             const BuildOptions& options, const Style& style)
    : Network{.weights = store, .norm_offset = style.norm_offset},
      config(text_config(whole_config)),
      layers(at_most(config, "num_hidden_layers", std::nullopt, kMaxLayers)),
      hidden_size(dimension(config, "hidden_size")),
      options_(options),
      whole_config_(whole_config),
      is_tied_(whole_config.get("tie_word_embeddings", config.get("tie_word_embeddings", false))),
      has_experts_(style.has_experts),
      prefix_(prefix_of(whole_config.has("text_config"), store)) {
  epsilon = static_cast<float>(positive(config, "rms_norm_eps", style.epsilon));
  plain = has_experts_ || whole_config.has("text_config") ? Plain::kPossibly : Plain::kIfListed;
  if (config.has("per_layer_config")) config.reject("per_layer_config", "is not supported");
  weights.set_aside("rotary_emb.inv_freq", "recomputed from the config");
}

ValueId LanguageModel::embed(std::shared_ptr<const Encoder> encoder) {
  encoder_ = std::move(encoder);
  table_ = embedding_table();
  const ValueId x = graph.embedding(prefix_ + "embed_tokens", {*table_});
  return encoder_ ? graph.inject(prefix_ + "pictures", x, {.first = 0, .replaces = true}) : x;
}

std::string LanguageModel::start_layer(size_t index) {
  graph.set_layer(index);
  return fmt::format("{}layers.{}.", prefix_, index);
}

ValueId LanguageModel::mlp(const std::string& name, ValueId x, bool bias) {
  require_silu(config);
  return swiglu(name, x, dimension(config, "intermediate_size"), bias);
}

Model LanguageModel::finish(ValueId x, const PositionEncoding& positions) {
  graph.set_layer(std::nullopt);
  const auto select = [&](ValueId all) { return graph.select_outputs(prefix_ + "outputs", all); };
  // An MTP head wants the last norm of every token.
  const ValueId normed = norm(prefix_ + "norm", options_.mtp_head ? x : select(x));
  x = options_.mtp_head ? select(normed) : normed;
  Model model;
  if (!is_classifier(whole_config_) && options_.head) {
    x = graph.linear(kHead, x, {head()});
  } else if (is_classifier(whole_config_) && whole_config_.has("classifier_from_token")) {
    model.classifier = {{head()}};
  } else if (is_classifier(whole_config_)) {
    model.classifier = {{matrix("score", read_labels(whole_config_).size(), hidden_size)}};
  }
  if (!options_.head) weights.set_aside(kHead, "embeddings need no head");

  model.graph = graph.finish(x);
  if (options_.mtp_head) model.graph.hidden = normed;
  model.max_positions = positions.max_positions;
  model.long_context = positions.long_context;
  model.encoder = encoder_;
  return model;
}

// A tied checkpoint may keep its one matrix under either name.
Weight LanguageModel::embedding_table() {
  const std::string name = prefix_ + "embed_tokens";
  const size_t rows = dimension(config, "vocab_size");
  if (is_tied_ && !weights.has_matrix(name) && weights.has_matrix(kHead)) {
    return weights.take_matrix({kHead, Role::kHead, rows, hidden_size});
  }
  checkpoint::Module table{name, Role::kEmbedding, rows, hidden_size};
  // Random layers make all tokens alike, which would send them to the same few experts and flatter
  // a benchmark. Embeddings that outweigh the layers keep them apart.
  if (has_experts_) table.dummy_gain = 32 * std::sqrt(static_cast<float>(hidden_size));
  return weights.take_matrix(table);
}

// A tied checkpoint may store the head as well. As in transformers, a head that differs wins.
Weight LanguageModel::head() {
  if (is_tied_ && !weights.has_matrix(kHead)) return *table_;
  Weight stored = weights.take_matrix({kHead, Role::kHead, table_->rows(), hidden_size});
  if (!is_tied_) return stored;
  if (weights.set_aside_if_copy(stored, *table_)) return *table_;
  log::warning("tie_word_embeddings is set, but {} differs from the embedding; using both",
               stored.name());
  return stored;
}

}  // namespace isoline::models
