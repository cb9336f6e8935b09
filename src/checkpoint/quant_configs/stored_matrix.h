#pragma once

#include "checkpoint/ledger.h"
#include "checkpoint/quant_configs/quant_config.h"
#include "checkpoint/weight.h"

namespace isoline::checkpoint {

// The tensor that holds a module's matrix or its codes, under any scheme's name; else null.
const StoredTensor* find_codes(const Ledger& ledger, const std::string& module);

// What the scheme comes to, taking its scales to be of their usual type.
Quantization format_of(const Scheme& scheme, const Module& module);

// Claims the module's tensors, and holds their shapes and types to the scheme.
Weight take_quantized(Ledger& ledger, const Module& module, const Scheme& scheme);

}  // namespace isoline::checkpoint
