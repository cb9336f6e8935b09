#pragma once

#include "checkpoint/weight.h"

namespace isoline::checkpoint {

// What shares a scale. Small groups are for integers only.
enum class Granularity : uint8_t { kTensor, kChannel, kSmallGroup };

struct Rule {
  Code code;  // Not kE2m1.
  Granularity granularity;
  // What the largest weight of a tensor or channel becomes; by default, the largest code.
  std::optional<float> top;
};

// A symmetric quantization of `source`, made as its rows are read and the same on every CPU.
Weight quantize(const Weight& source, const Rule& rule);

}  // namespace isoline::checkpoint
