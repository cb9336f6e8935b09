#pragma once

#include <span>

#include "base/token.h"
#include "checkpoint/weight_store.h"

namespace isoline::models {

// Qwen4-Exp's table of hashed n-grams. It has tens of billions of parameters, of which a token
// needs a few rows, so it stays in its files: the host reads those rows, and they become its
// features.
class NgramEmbedding {
 public:
  // `index` counts the model's earlier tables.
  NgramEmbedding(const JsonFields& config, checkpoint::WeightStore& weights,
                 const std::string& name, size_t index);

  size_t longest() const { return multipliers_.size(); }
  size_t width() const { return head_sizes_.size() * shards_.front().columns(); }

  // For the last of `tokens`. It needs the `longest()` last ones, or all of a shorter sequence.
  void look_up(std::span<const TokenId> tokens, std::span<float> out) const;

 private:
  void take_shards(const JsonFields& config, checkpoint::WeightStore& weights,
                   const std::string& name, size_t rows);

  TokenId end_token_;                 // No n-gram reaches back past it.
  std::vector<int64_t> multipliers_;  // By a token's distance from the last.
  std::vector<int64_t> head_sizes_;   // Each head hashes into its own prime number of rows.
  std::vector<int64_t> head_starts_;
  std::vector<checkpoint::Weight> shards_;
};

}  // namespace isoline::models
