#pragma once

#include "base/digest.h"
#include "base/thread_pool.h"
#include "checkpoint/safetensors.h"

namespace isoline::checkpoint {

// Identifies tensors by their names, shapes and bytes, however they are spread over files. It reads
// them all. The bulk goes through xxHash, which tells honest files apart but not crafted ones.
Digest content_digest(const StoredTensors& tensors, ThreadPool& pool);

// Of all names and shapes, and a few bytes of up to some thousand tensors. It tells one training
// run from another in an instant, and does not find damage.
Digest sampled_digest(const StoredTensors& tensors);

}  // namespace isoline::checkpoint
