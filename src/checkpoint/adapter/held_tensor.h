#pragma once

#include <algorithm>
#include <map>
#include <memory>

#include "checkpoint/safetensors.h"
#include "checkpoint/weight.h"

namespace isoline::checkpoint {

// A tensor of floats in memory, in row-major order.
struct HeldTensor {
  DType dtype;
  Shape shape;
  std::shared_ptr<const std::vector<std::byte>> bytes;

  // The tensor must have one or two dimensions.
  Weight as_weight(std::string name) const {
    return {std::move(name), dtype, shape.size() == 2 ? shape.front() : 1, shape.back(),
            [all = bytes, size = size_of(dtype)](size_t first, std::span<std::byte> out) {
              std::copy_n(all->data() + first * size, out.size(), out.data());
            }};
  }
};

using HeldTensors = std::map<std::string, HeldTensor>;

}  // namespace isoline::checkpoint
