#pragma once

#include "base/digest.h"
#include "base/thread_pool.h"
#include "checkpoint/safetensors.h"

namespace isoline::checkpoint {

// Identifies tensors by their names, shapes and bytes, however they are spread over files. It reads
// them all. The bulk goes through xxHash, which tells honest files apart but not crafted ones.
Digest content_digest(const StoredTensors& tensors, ThreadPool& pool);

}  // namespace isoline::checkpoint
