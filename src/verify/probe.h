#pragma once

#include "backends/interface/backend.h"

namespace isoline::verify {

// Digests the logits of a short, fixed prefill, and the start of a decoding step. Those have the
// same bits on any CPU and at any degree, so a digest from a run that passed the self-check can
// stand in for the reference. Overwrites the first blocks of the cache.
std::string probe(backends::Backend& backend, const backends::Capacity& capacity,
                  size_t vocabulary_size);

}  // namespace isoline::verify
