#pragma once

#include "checkpoint/weight.h"

// Random values that depend on the name alone. A matrix has unit gain; a vector lies around one.
namespace isoline::checkpoint {

Weight random_weight(std::string name, DType dtype, size_t rows, size_t columns, float gain = 1);
Weight random_weight(std::string name, const Quantization& format, size_t rows, size_t columns);

}  // namespace isoline::checkpoint
