#pragma once

#include "models/blocks/config.h"
#include "models/blocks/network.h"
#include "models/model.h"

namespace isoline::models {

// The two ends of a decoder: its embedding, and its last norm and head. A family writes the layers
// between them.
class LanguageModel : public Network {
 public:
  struct Names {
    std::optional<std::string> prefix;  // If that is not "model." or "model.language_model.".
    const char* embedding = "embed_tokens";
    const char* layers = "layers";
    const char* norm = "norm";  // Null if it has no last norm.
  };

  struct Style {
    double epsilon = 1e-6;  // Unless the config has one.
    float norm_offset = 0;
    bool has_experts = false;
    const char* defaults = "{}";  // JSON, for the keys that the family's configs may leave out.
    Names names;
  };

  LanguageModel(const JsonFields& whole_config, WeightStore& store, const BuildOptions& options,
                const Style& style);

  // With an encoder, its features replace the scaled embeddings of its tokens.
  ValueId embed(std::shared_ptr<const Encoder> encoder = nullptr, double factor = 1);
  // Returns the prefix of the names of the layer's modules.
  std::string start_layer(size_t index);
  // SwiGLU, as the config describes it.
  ValueId mlp(const std::string& name, ValueId x, bool bias = false);
  // Those that follow the last layer, as DeepSeek stores them.
  void set_aside_mtp_layers();
  Model finish(ValueId x, const PositionEncoding& positions);

  const std::string& prefix() const { return prefix_; }

  double logit_divisor = 1;
  std::optional<double> logit_cap;  // The logits become cap * tanh(logits / cap).
  const JsonFields config;          // The language model's part of the whole.
  const size_t layers;
  const size_t hidden_size;

 private:
  Weight embedding_table();
  Weight head();
  ValueId logits(ValueId x);
  std::vector<Dense> classifier();

  BuildOptions options_;
  Names names_;
  JsonFields whole_config_;
  bool is_tied_;
  bool has_experts_;
  std::string prefix_;
  std::optional<Weight> table_;
  std::shared_ptr<const Encoder> encoder_;
};

}  // namespace isoline::models
