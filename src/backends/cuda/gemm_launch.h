#pragma once

#include "backends/cuda/launcher.h"

namespace isoline::backends::cuda {

// What a group's matmuls have in common.
struct MatmulInput {
  graph::Axis axis;
  Rows x;  // A row for each token, or in a combine for each pick.
  size_t width;
  size_t most_picks;
  Picks picks;
  size_t experts = 1;
  SortedPicks sorted;
  bool is_lm_head = false;
};

// An input that other ops read too stays in floats, whatever the numerics.
GemmFamily family_of(const MatrixLayout& layout, DType input);

// Launches the matrices of `args`, with the tile that suits the bucket.
void launch_gemm(const Stream& stream, const Bucket& bucket, const MatmulInput& input,
                 GemmArgs args, size_t matrices);

}  // namespace isoline::backends::cuda
