#pragma once

#include <optional>
#include <string>

#include "checkpoint/weight_store.h"
#include "models/blocks/rotary.h"
#include "models/encoder.h"
#include "models/ngram_embedding.h"
#include "models/pooling.h"

namespace isoline::models {

using checkpoint::WeightStore;

struct BuildOptions {
  bool head = true;  // Without it, as for embeddings, the graph gives what the head would be given.
  bool mtp_head = false;  // With it, the main graph also gives every token's hidden state.
};

// What is added to a token's embedding, as its features: a row for its position, and one for its
// type, which tells the second text of a pair.
struct LearnedPositions {
  graph::Weight positions;
  std::optional<graph::Weight> types;
  // RoBERTa's: this token has the row of its id, and the others count on from there.
  std::optional<int32_t> padding;
};

struct Model {
  std::string family;  // config.json's model_type.
  graph::Graph graph;
  size_t max_positions = 0;
  const char* why_no_longer = nullptr;     // If set, no flag can take it past that length.
  std::shared_ptr<const Encoder> encoder;  // Null if only text is served.
  // The parts of a tensor's name that mark it as the encoder's, whether or not that is served.
  std::vector<std::string> encoder_modules;
  // Multi-token prediction. From a token, with the hidden state before it as features, it gives
  // logits for the next and a hidden state to go on from.
  std::optional<graph::Graph> mtp_head;

  // With any, a token's features are an image's embedding or zeros, then 1 unless it is of an
  // image, and then its rows of each table.
  std::vector<NgramEmbedding> ngrams;

  std::optional<LearnedPositions> learned_positions;
  std::vector<Dense> classifier;  // From the pooled vector to the labels' logits.
  std::optional<LongContext> long_context;
  bool uses_long_context = false;

  // transformers takes LongRoPE's long factors once a sequence is long, for its earlier tokens too,
  // so a token's result would depend on what follows it. As in vLLM, the longest sequence that may
  // come decides instead, once.
  void fit_to_length(size_t length);
};

// Each is defined under families/, in the file of its name or of its nearest kin.
using Family = Model(const JsonFields& config, WeightStore& weights, const BuildOptions& options);

// Whether both the config and the checkpoint have an encoder. If not, its modules are set aside.
bool has_encoder(const JsonFields& config, WeightStore& weights,
                 const std::vector<std::string>& modules);
// For a family whose encoder is not implemented, and which therefore takes only text.
Model without_encoder(Model model, WeightStore& weights, std::vector<std::string> modules);

// Whether it is a model such as BERT, which reads a text both ways and generates none.
bool is_text_encoder(const JsonFields& config);

// Refuses a config that `build` would refuse whatever the weights, so it can run before they are
// downloaded.
void check_supported(const JsonFields& config, const checkpoint::QuantConfig& quant_config);

// Builds the model that `config` describes, and checks that it accounts for every stored tensor.
Model build(const JsonFields& config, WeightStore& weights, const BuildOptions& options = {});

}  // namespace isoline::models
