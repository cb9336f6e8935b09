#pragma once

#include <span>

#include "backends/cpu/kernels/kernels.h"
#include "base/arithmetic.h"

namespace isoline::backends::cpu {

// A matrix of `channels` by `depth`, stored as consecutive panels and padded with zeros. Weights
// are stored this way, and so are the keys and values of a cache block. It does not own its bytes.
struct Panels {
  std::byte* data;
  DType dtype;
  size_t channels;
  size_t depth;

  size_t count() const { return ceil_div(channels, kPanelWidth); }
  size_t padded_depth() const { return round_up(depth, interleave_of(dtype)); }
  // What `k` steps along the depth take in one panel.
  size_t bytes_for(size_t k) const { return k * kPanelWidth * size_of(dtype); }
  size_t bytes() const { return count() * bytes_for(padded_depth()); }
  std::byte* panel(size_t index) const { return data + index * bytes_for(padded_depth()); }

  // Stores `count` channels of one panel, from row-major elements of the panels' own type.
  void write_channels(size_t first, size_t count, const std::byte* elements) const;
  // Stores element k of every channel. Clears k + 1 too if it shares a pair with k and so would be
  // read with it: zero times a stale NaN is not zero.
  void write_across(size_t k, const std::byte* elements) const;
  void prefetch_across(size_t k) const;

  void read_channel(size_t channel, std::span<float> out) const;
};

}  // namespace isoline::backends::cpu
