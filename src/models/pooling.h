#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "base/files.h"
#include "graph/graph.h"

namespace isoline::models {

// A linear layer on the pooled vector. It is small enough to run on the host.
struct Dense {
  enum class Activation : uint8_t { kIdentity, kTanh, kRelu, kGelu };

  checkpoint::Weight weight;
  std::optional<checkpoint::Weight> bias;
  Activation activation = Activation::kIdentity;
  std::optional<graph::Norm> norm;  // A layer norm, after the activation.
};

// How the last layer's outputs become one embedding, or one logit for each label.
struct Pooling {
  enum class Over : uint8_t { kLast, kMean, kFirst };
  enum class Scoring : uint8_t { kIdentity, kSigmoid, kSoftmax };

  Over over = Over::kLast;
  bool normalize = true;     // For a classifier, whether `scoring` applies.
  std::vector<Dense> dense;  // sentence-transformers' modules.

  std::vector<std::string> labels;  // Empty unless it is a classifier.
  Scoring scoring = Scoring::kIdentity;
  // If set, the labels' logits are the head's for these tokens; or for one label, the second
  // token's less the first's.
  std::vector<std::string> label_tokens;
  std::optional<int32_t> padding;  // A decoder's classifier reads the last token that is not this.

  bool is_by_token = false;           // Its head was trained for each token, and not for a text.
  std::optional<int32_t> step_token;  // Of the outputs by token, only this one's are given.

  std::optional<size_t> max_length;
  bool lowercases = false;
  std::map<std::string, std::string> prompts;  // To put before a text, by name.
  std::optional<std::string> default_prompt;
};

// Classifiers of texts include rerankers, and those of tokens include Qwen's reward models.
bool is_classifier(std::string_view architecture);
bool is_classifier(const JsonFields& config);
bool classifies_tokens(const JsonFields& config);
bool is_reward_model(const JsonFields& config);
std::vector<std::string> read_labels(const JsonFields& config);

// What a sentence-transformers folder declares, or a config that names a classifier, an encoder or
// a model without a head. None for a model that generates.
std::optional<Pooling> read_pooling(const JsonFields& config, const Files& files);

}  // namespace isoline::models
