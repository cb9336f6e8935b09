#pragma once

#include "backends/interface/quant_blocks.h"
#include "base/matrix.h"

namespace isoline::verify {

// What integer weights see of `x`: the definition in quant_blocks.h, as plain loops.
Matrix quantize_in_blocks(const Matrix& x, const backends::QuantBlocks& blocks, size_t terms);

}  // namespace isoline::verify
