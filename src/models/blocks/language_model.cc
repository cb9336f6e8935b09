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
      config(text_config(whole_config).with_defaults(style.defaults)),
      layers(at_most(config, "num_hidden_layers", std::nullopt, kMaxLayers)),
      hidden_size(dimension(config, "hidden_size")),
      options_(options),
      names_(style.names),
      whole_config_(whole_config),
      is_tied_(whole_config.get("tie_word_embeddings", config.get("tie_word_embeddings", false))),
      has_experts_(style.has_experts),
      prefix_(style.names.prefix.value_or(prefix_of(whole_config.has("text_config"), store))) {
  epsilon = static_cast<float>(positive(config, "rms_norm_eps", style.epsilon));
  plain = has_experts_ || whole_config.has("text_config") ? Plain::kPossibly : Plain::kIfListed;
  weights.set_aside("rotary_emb.inv_freq", "recomputed from the config");
}

ValueId LanguageModel::embed(std::shared_ptr<const Encoder> encoder, double factor) {
  encoder_ = std::move(encoder);
  table_ = embedding_table();
  ValueId x = graph.embedding(prefix_ + names_.embedding, {*table_});
  x = scale(prefix_ + "embed_scale", x, factor);
  return encoder_ ? graph.inject(prefix_ + "pictures", x, {.first = 0, .replaces = true}) : x;
}

std::string LanguageModel::start_layer(size_t index) {
  graph.set_layer(index);
  return fmt::format("{}{}.{}.", prefix_, names_.layers, index);
}

ValueId LanguageModel::mlp(const std::string& name, ValueId x, bool bias) {
  require_silu(config);
  return gated_mlp(name, x, dimension(config, "intermediate_size"), bias);
}

void LanguageModel::set_aside_mtp_layers() {
  const auto name = [&](size_t i) { return fmt::format("{}{}.{}", prefix_, names_.layers, i); };
  for (size_t i = layers; weights.has_matrix(name(i) + ".eh_proj"); ++i)
    weights.set_aside(name(i), "this family's MTP head is not supported");
}

Model LanguageModel::finish(ValueId x, const PositionEncoding& positions) {
  graph.set_layer(std::nullopt);
  const auto select = [&](ValueId all) { return graph.select_outputs(prefix_ + "outputs", all); };
  // An MTP head wants the last norm of every token.
  if (!options_.mtp_head) x = select(x);
  const ValueId normed = names_.norm != nullptr ? norm(prefix_ + names_.norm, x) : x;
  x = options_.mtp_head ? select(normed) : normed;
  Model model;
  if (is_classifier(whole_config_)) {
    model.classifier = classifier();
  } else if (options_.head) {
    x = logits(x);
  }
  if (!options_.head) weights.set_aside(kHead, "embeddings need no head");

  model.graph = graph.finish(x);
  if (options_.mtp_head) model.graph.hidden = normed;
  model.max_positions = positions.max_positions;
  model.long_context = positions.long_context;
  model.encoder = encoder_;
  return model;
}

// The division comes before the head, where there are fewer numbers.
ValueId LanguageModel::logits(ValueId x) {
  x = scale("logits.divided", x, 1 / (logit_divisor * logit_cap.value_or(1)));
  x = graph.linear(kHead, x, {.weight = head(), .is_lm_head = true});
  if (!logit_cap) return x;
  return scale("logits.capped", graph.unary("logits.tanh", x, {ActivationFn::kTanh}), *logit_cap);
}

std::vector<Dense> LanguageModel::classifier() {
  const char* key = "classifier_from_token";
  if (whole_config_.has(key)) {
    if (logit_cap || logit_divisor != 1)
      whole_config_.reject(key, "needs logits that are unscaled");
    return {{head()}};
  }
  const auto dense = [&](const std::string& name, size_t outputs, bool bias) {
    Dense layer{matrix(name, outputs, hidden_size)};
    if (bias) layer.bias = weights.take_vector(name + ".bias", outputs);
    return layer;
  };
  const size_t labels = read_labels(whole_config_).size();
  if (!is_reward_model(whole_config_)) {
    return {dense("score", labels,
                  classifies_tokens(whole_config_) && weights.has_prefix("score.bias"))};
  }
  std::vector<Dense> both{dense("score.0", hidden_size, true), dense("score.2", labels, true)};
  both.front().activation = Dense::Activation::kRelu;
  return both;
}

// A tied checkpoint may keep its one matrix under either name.
Weight LanguageModel::embedding_table() {
  const std::string name = prefix_ + names_.embedding;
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
