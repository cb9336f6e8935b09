#pragma once

#include "models/blocks/config.h"
#include "models/blocks/network.h"
#include "models/model.h"

namespace isoline::models {

// The two ends of a decoder: its embedding, and its last norm and head. A family writes the layers
// between them.
class LanguageModel : public Network {
 public:
  struct Style {
    double epsilon = 1e-6;  // Unless the config has one.
    float norm_offset = 0;
    bool has_experts = false;
  };

  LanguageModel(const JsonFields& whole_config, WeightStore& store, const BuildOptions& options,
                const Style& style);

  // With an encoder, its features replace the embeddings of its tokens.
  ValueId embed(std::shared_ptr<const Encoder> encoder = nullptr);
  // Returns the prefix of the names of the layer's modules.
  std::string start_layer(size_t index);
  ValueId mlp(const std::string& name, ValueId x, bool bias = false);
  Model finish(ValueId x, const PositionEncoding& positions);

  const JsonFields config;  // The language model's part of the whole.
  const size_t layers;
  const size_t hidden_size;

 private:
  Weight embedding_table();
  Weight head();

  BuildOptions options_;
  JsonFields whole_config_;
  bool is_tied_;
  bool has_experts_;
  std::string prefix_;
  std::optional<Weight> table_;
  std::shared_ptr<const Encoder> encoder_;
};

}  // namespace isoline::models
