#pragma once

#include "backends/cuda/step_buffer.h"

namespace isoline::backends::cuda {

// The first rows of a value, once the stream has come this far.
Matrix read_value(const Program& program, const Stream& stream, graph::ValueId value, size_t rows);

// Runs one matmul of each family with every tile, on random inputs, and fails unless all give the
// same bits. The self-check holds the smallest to the reference.
void check_variants(const Program& program, StepBuffer& steps, const Stream& stream);

}  // namespace isoline::backends::cuda
