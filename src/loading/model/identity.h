#pragma once

#include "backends/interface/backend.h"
#include "base/digest.h"
#include "base/thread_pool.h"
#include "loading/model/model_source.h"

// What tells one served model from another.
namespace isoline::loading {

struct Trait {
  const char* name;
  std::string value;
};

// What the processes of one model must have in common. The checkpoint's tensors are only sampled,
// since no rank should have to read them all.
std::vector<Trait> traits_of(const ModelSource& source, const Options& options,
                             const backends::Device& device);

// Whether its weights are random, or were when it was compiled.
bool is_dummy(const ModelSource& source);

// A digest of the checkpoint's tensors, which reads them all. A compiled model remembers it.
std::string identify_weights(const ModelSource& source, ThreadPool& pool);

// Digests all that determines the logits' bits.
Digest fingerprint_of(const ModelSource& source, const Options& options,
                      const backends::Rounding& rounding, const backends::Device& device,
                      ThreadPool& pool);

}  // namespace isoline::loading
