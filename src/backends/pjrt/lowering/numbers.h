#pragma once

#include "backends/pjrt/lowering/ops.h"
#include "base/dtype.h"
#include "checkpoint/quantization.h"

// Number formats in integer arithmetic, which works on a chip that lacks them and which a compiler
// cannot drop as excess precision.
namespace isoline::backends::pjrt {

Element storage_of(DType dtype);

// Between float32 and the bits of `dtype`, as base/dtype.h has it.
Tensor encode(const Tensor& x, DType dtype);
Tensor decode(const Tensor& bits, DType dtype);
Tensor decode(const Tensor& codes, checkpoint::Code code);

inline Tensor rounded(const Tensor& x, DType dtype) { return decode(encode(x, dtype), dtype); }

// Of floats that are small whole numbers. Devices differ in how `convert` would round.
Tensor to_integers(const Tensor& x);

Tensor sigmoid(const Tensor& x);
Tensor silu(const Tensor& x);
Tensor gelu(const Tensor& x, bool by_tanh);
Tensor softplus(const Tensor& x);
Tensor softmax(const Tensor& x);  // Along the last axis.

}  // namespace isoline::backends::pjrt
