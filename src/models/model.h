#pragma once

#include <string>

#include "base/json_fields.h"
#include "checkpoint/weight_store.h"
#include "graph/graph.h"
#include "models/rotary.h"
#include "models/tower.h"

namespace isoline::models {

// How build_with_mtp_head tells a family.
inline constexpr const char* kWantsMtpHead = "isoline_predictor";

struct Model {
  std::string family;  // config.json's model_type.
  graph::Graph graph;
  size_t max_positions = 0;
  std::optional<Tower> tower;
  // Multi-token prediction. From a token, with the hidden state before it as features, it gives
  // logits for the next and a hidden state to go on from.
  std::optional<graph::Graph> mtp_head;
  std::optional<LongContext> long_context;
  bool uses_long_context = false;

  // transformers takes LongRoPE's long factors once a sequence is long, for its earlier tokens too,
  // so a token's result would depend on what follows it. As in vLLM, the longest sequence that may
  // come decides instead, once.
  void fit_to_length(size_t length);
};

// Refuses a config that `build` would refuse whatever the weights, so it can run before they are
// downloaded.
void check_supported(const JsonFields& config, const checkpoint::QuantConfig& dialect);

// Builds the model that `config` describes, and checks that it accounts for every stored tensor.
Model build(const JsonFields& config, checkpoint::WeightStore& weights);

// Builds the model with its MTP head. The graph then gives every token's hidden state too.
Model build_with_mtp_head(const JsonFields& config, checkpoint::WeightStore& weights);

// Builds the model for embeddings: in place of logits, the graph gives what the head would be
// given.
Model build_headless(const JsonFields& config, checkpoint::WeightStore& weights);

}  // namespace isoline::models
