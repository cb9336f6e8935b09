#pragma once

#include "gguf/import.h"

namespace isoline::gguf {

// From llama.cpp's names to transformers'. A key is a whole name, or one without its ".weight" or
// ".bias". In a layer's value, "{}" stands for an expert, and the tensor is a stack of them.
using Names = std::map<std::string, std::string, std::less<>>;

struct WeightNames {
  // As Llama has them, and most others.
  static WeightNames usual();
  void set(const Names& names);

  Names outside_layers;
  Names in_layers;
  std::string layer_start = "blk.";
  std::string layers = "model.layers.";
  std::optional<size_t> first_mtp_layer;  // If the family keeps that layer under "mtp.".
  size_t experts = 0;
};

// Moves all tensors to the catalog. One without a name here keeps its own, so that it is refused as
// unused.
void name_weights(Import& file, const WeightNames& names);

}  // namespace isoline::gguf
