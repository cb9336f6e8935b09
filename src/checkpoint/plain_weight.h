#pragma once

#include "checkpoint/safetensors.h"
#include "checkpoint/weight.h"

namespace isoline::checkpoint {

// A tensor of floats as a matrix, whose rows run along its first axis. A vector is one row.
Weight plain_weight(std::string name, const StoredTensor& tensor);

}  // namespace isoline::checkpoint
