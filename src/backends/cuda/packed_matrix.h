#pragma once

#include "backends/cuda/allocator.h"
#include "backends/cuda/precision.h"

namespace isoline::backends::cuda {

// A matrix on the GPU in its stored width, as the strips of gemm_args.h.
struct PackedMatrix {
  // Streams it from the checkpoint, a few strips at a time on each of the pool's threads.
  PackedMatrix(const graph::Weight& weight, const Precision& precision, Allocator& allocator,
               ThreadPool& pool);

  // Whether one launch can multiply the same prepared activations by both.
  bool stacks_with(const PackedMatrix& other) const {
    return layout == other.layout && blocks == other.blocks;
  }

  std::optional<QuantBlocks> blocks;  // If it is quantized.
  MatrixLayout layout;
  StripMatrix strips;
  uint32_t places;
  const uint32_t* columns = nullptr;  // Of each place, unless that is the place itself.
  const float* column_factors = nullptr;
};

}  // namespace isoline::backends::cuda
