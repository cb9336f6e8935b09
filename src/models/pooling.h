#pragma once

#include <filesystem>
#include <optional>

#include "base/files.h"

namespace isoline::models {

// How the last layer's outputs become one embedding.
struct Pooling {
  enum class Over : uint8_t { kLast, kMean };

  Over over = Over::kLast;
  bool normalize = true;
};

// What a sentence-transformers folder declares, or a config that names a model without a head.
// None for a model that generates.
std::optional<Pooling> read_pooling(const JsonFields& config, const Files& files);

}  // namespace isoline::models
