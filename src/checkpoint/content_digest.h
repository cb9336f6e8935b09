#pragma once

#include "base/digest.h"
#include "base/thread_pool.h"
#include "checkpoint/safetensors.h"

namespace isoline::checkpoint {

// Identifies tensors by their names, shapes and bytes, however they are spread over files. It reads
// them all. The bulk goes through xxHash, which tells honest files apart but not crafted ones.
class ContentDigest {
 public:
  explicit ContentDigest(StoredTensors tensors) : tensors_(std::move(tensors)) {}

  // These take the tensors whose names have a prefix. Whoever reads those next finds them in the
  // page cache, so the disk is read once.
  void read(std::string_view prefix, ThreadPool& pool);
  void evict(std::string_view prefix) const;
  // Reads the rest.
  Digest finish(ThreadPool& pool);

 private:
  StoredTensors tensors_;
  std::map<std::string, std::vector<uint64_t>> hashes_;  // Of each tensor's pieces.
  std::vector<std::byte> buffers_;
};

// Digests all names and shapes, and a few bytes of up to some thousand tensors. That tells one
// training run from another in an instant, and does not find damage.
Digest sampled_digest(const StoredTensors& tensors);

}  // namespace isoline::checkpoint
