#pragma once

#include <span>
#include <vector>

#include "loading/input/input_processor.h"

namespace isoline::loading {

// What a pooling model does on the host, before its graph and after it. Its arithmetic has one
// order and calls no library, so its bits are the same on every machine.
class Pooler {
 public:
  Pooler(const ModelSource& source, const InputProcessor& input_processor);

  // Each token's features; none unless the model has learned positions. The tokens from `second` on
  // have the second type.
  std::vector<const float*> features_of(std::span<const TokenId> tokens, size_t second) const;

  size_t width() const { return width_; }  // Of what `project` gives.
  // From the pooled outputs to an embedding that is not yet normalized, or to logits.
  std::vector<float> project(std::vector<double> pooled) const;
  // From logits to scores.
  std::vector<float> activate(std::vector<float> logits) const;

 private:
  struct Layer {
    Matrix columns;  // A row for each input.
    std::vector<float> bias;
    models::Dense::Activation activation;
    std::vector<float> norm_gains;  // Empty unless a layer norm follows.
    std::vector<float> norm_biases;
    double epsilon = 0;

    void normalize(std::span<double> values) const;
  };

  void add_positions(const models::LearnedPositions& learned);
  void add_layer(const models::Dense& dense);

  std::vector<Matrix> positions_;  // By type.
  std::optional<TokenId> padding_;
  std::vector<Layer> layers_;
  models::Pooling::Scoring scoring_;
  size_t width_;
};

}  // namespace isoline::loading
