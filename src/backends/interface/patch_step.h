#pragma once

#include "backends/interface/backend.h"

namespace isoline::backends {

// The one step in which a vision tower takes a whole encoder input. Its tokens are the patches,
// with those that make one token of the language model side by side.
class PatchStep {
 public:
  // For an encoder input of this many of the language model's tokens.
  static Capacity capacity_for(const graph::Graph& tower, size_t tokens);

  // The size is in those tokens too. The features are zeros, to be filled in.
  PatchStep(const graph::Graph& tower, size_t rows, size_t columns,
            const LoadedAdapter* adapter = nullptr);
  PatchStep(const PatchStep&) = delete;
  PatchStep& operator=(const PatchStep&) = delete;
  ~PatchStep() = default;

  const Step& step() const { return step_; }
  std::span<float> features(size_t patch) { return features_.row(patch); }
  // For checks and benchmarks.
  void use_bucket(std::optional<size_t> bucket) { step_.bucket = bucket; }
  void fill_at_random();

 private:
  Matrix features_;
  std::vector<BlockId> blocks_;
  Step step_;
};

}  // namespace isoline::backends
