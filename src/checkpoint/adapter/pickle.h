#pragma once

#include <map>
#include <string_view>

#include "checkpoint/safetensors.h"

namespace isoline::checkpoint {

// A view of one of the storages in a file that torch.save wrote. It counts in elements.
struct PickledTensor {
  DType dtype;
  std::string storage;
  size_t offset;
  Shape shape;
  Shape strides;
};

// Reads a pickled dictionary of tensors. A pickle is a program, and this is no interpreter: it
// knows the few names that such a dictionary holds, calls nothing, and refuses all else.
std::map<std::string, PickledTensor> read_pickled_tensors(std::string_view pickle);

}  // namespace isoline::checkpoint
