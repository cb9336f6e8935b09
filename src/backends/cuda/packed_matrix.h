#pragma once

#include <map>

#include "backends/cuda/allocator.h"
#include "backends/cuda/precision.h"

namespace isoline::backends::cuda {

// A matrix on the GPU in its stored width, as the strips of gemm_args.h.
struct PackedMatrix {
  // Allocator::fill_deferred streams it from the checkpoint, and it must not move until then.
  PackedMatrix(const graph::Weight& weight, const Precision& precision, Allocator& allocator);

  // Whether one launch can multiply the same prepared activations by both.
  bool stacks_with(const PackedMatrix& other) const {
    return layout == other.layout && blocks == other.blocks;
  }

  std::optional<checkpoint::Quantization> format;  // If it is quantized; likewise the blocks.
  std::optional<QuantBlocks> blocks;
  MatrixLayout layout;
  StripMatrix strips;
  uint32_t places;
};

// All of a program's matrices, which the replicas on one GPU share. Without a GPU it only counts.
struct MatrixStore {
  explicit MatrixStore(Gpu* gpu)
      : stream(gpu != nullptr ? std::make_unique<Stream>(*gpu) : nullptr) {}

  std::unique_ptr<Stream> stream;
  Allocator allocator{stream.get()};
  std::map<std::string, PackedMatrix> by_name;
  bool is_loaded = false;
};

// A linear's matrix, or one for each expert. Null for an expert that has none.
using Matrices = std::vector<const PackedMatrix*>;

// Experts of several formats take a launch for each. Gives one expert of each format.
std::vector<size_t> one_of_each_format(const Matrices& matrices);
// Of those experts whose matrix among `formats` has the format of that expert's. Any `biases` are
// padded for each.
MatrixBank make_bank(const Matrices& matrices, const Matrices& formats, size_t expert,
                     Allocator& allocator, const float* biases = nullptr, size_t channels = 0);

}  // namespace isoline::backends::cuda
