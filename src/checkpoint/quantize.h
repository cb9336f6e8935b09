#pragma once

#include "checkpoint/weight.h"

namespace isoline::checkpoint {

// What shares a scale. kRotated is rotated_format, for integers only; the last is that with one
// scale for a channel, for bytes only.
enum class Granularity : uint8_t { kTensor, kChannel, kRotated, kRotatedChannel };

struct Rule {
  Code code;  // Not kE2m1.
  Granularity granularity;
  // What the largest weight of a tensor or channel becomes; by default, the largest code.
  std::optional<float> top;
};

// The typical size of each column of these matrices, which read one input. Training leaves small
// weights where the inputs are large, so a step that suits their neighbours errs most where it
// matters most. Dividing each column by its size evens out the weights and the inputs at once.
// If their input comes from a norm, its gains say which columns will meet outliers.
using ReadGains = std::function<std::vector<float>()>;
ColumnFactors balance_columns(std::vector<Weight> matrices, ReadGains read_gains = nullptr);

// A symmetric quantization of `source`, made as its rows are read and the same on every CPU. Only
// integers take `balance`.
Weight quantize(const Weight& source, const Rule& rule, ColumnFactors balance = {});

}  // namespace isoline::checkpoint
