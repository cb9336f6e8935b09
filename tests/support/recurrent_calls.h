#pragma once

#include <algorithm>
#include <vector>

#include "backends/cpu/kernels/kernels.h"
#include "support/numbers.h"

// A sequence through each recurrent kernel, from an empty state, at most `chunk` tokens to a call.
namespace isoline::test {

struct ConvolutionCall {
  size_t tokens;
  size_t channels;
  size_t length;
  std::vector<float> taps;  // [length][channels]
  std::vector<float> x;     // [tokens][channels]

  template <typename Draw>
  static ConvolutionCall random(size_t tokens, size_t channels, size_t length, const Draw& draw) {
    return {tokens, channels, length, draw(length * channels), draw(tokens * channels)};
  }

  std::vector<float> run(const backends::cpu::Kernels& kernels, size_t chunk) const {
    std::vector<float> history((length - 1) * channels);
    std::vector<float> out(x.size());
    for (size_t first = 0; first < tokens; first += chunk) {
      kernels.convolve({.rows = std::min(chunk, tokens - first),
                        .channels = channels,
                        .length = length,
                        .taps = taps.data(),
                        .history = history.data(),
                        .x = &x[first * channels],
                        .out = &out[first * channels],
                        .stride = channels});
    }
    return out;
  }
};

struct RecurrenceCall {
  size_t tokens;
  size_t key_size;
  size_t columns;
  std::vector<float> queries;  // [tokens][key_size], as are the keys.
  std::vector<float> keys;
  std::vector<float> values;  // [tokens][columns]
  std::vector<float> strengths;
  std::vector<float> steps;
  float rate = 0.05F;

  // No query or key is longer than 1. The gates' inputs are drawn.
  template <typename Draw>
  static RecurrenceCall random(Numbers& numbers, size_t tokens, size_t key_size, size_t columns,
                               const Draw& draw) {
    const double reach = 1 / std::sqrt(static_cast<double>(key_size));
    return {tokens,
            key_size,
            columns,
            numbers.ordinary(tokens * key_size, reach),
            numbers.ordinary(tokens * key_size, reach),
            numbers.ordinary(tokens * columns),
            draw(tokens),
            draw(tokens)};
  }

  std::vector<float> run(const backends::cpu::Kernels& kernels, size_t chunk) const {
    std::vector<float> state(key_size * columns);
    std::vector<float> out = values;
    for (size_t first = 0; first < tokens; first += chunk) {
      kernels.recur({.tokens = std::min(chunk, tokens - first),
                     .key_size = key_size,
                     .columns = columns,
                     .queries = &queries[first * key_size],
                     .keys = &keys[first * key_size],
                     .strengths = &strengths[first],
                     .steps = &steps[first],
                     .rate = rate,
                     .state = state.data(),
                     .values = &out[first * columns],
                     .stride = columns});
    }
    return out;
  }
};

}  // namespace isoline::test
