#pragma once

#include <span>

#include "graph/graph.h"

// One token of each recurrent op. `state` is the sequence's, in the shape that the graph declares.
namespace isoline::backends::reference {

void convolve(const Matrix& taps, std::span<const float> x, std::span<float> state,
              std::span<float> out);

struct DeltaToken {
  std::span<const float> query;
  std::span<const float> key;
  std::span<const float> value;
  float decay;
  float strength;
};

// What each value head sees of one row of the op's inputs.
std::vector<DeltaToken> split_heads(const graph::GatedDelta& op,
                                    std::span<const Matrix* const> inputs, size_t row);

// For one head.
void recur(const DeltaToken& token, std::span<float> state, std::span<float> out);

}  // namespace isoline::backends::reference
