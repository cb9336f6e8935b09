#pragma once

#include <cstddef>
#include <optional>
#include <vector>

namespace isoline::backends::pjrt {

// What the flags say. An empty list takes its default.
struct BucketSettings {
  bool enabled = true;
  std::vector<size_t> prefill;   // Tokens in a pass.
  std::vector<size_t> contexts;  // Lengths of a sequence.
  std::vector<size_t> patches;   // Of an encoder input.
  std::optional<size_t> decode_batch;
  bool patches_enabled = true;
};

}  // namespace isoline::backends::pjrt
