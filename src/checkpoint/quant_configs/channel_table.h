#pragma once

#include <vector>

#include "checkpoint/quantization.h"
#include "checkpoint/safetensors.h"

namespace isoline::checkpoint {

// A stored tensor whose *lines*, its rows or its columns, each belong to one or more consecutive
// output channels.
struct ChannelTable {
  struct Selection {
    std::vector<std::byte> bytes;
    std::vector<size_t> offsets;  // For each channel asked for, where its line starts.

    const std::byte* line(size_t index) const { return &bytes[offsets[index]]; }
  };

  StoredTensor tensor;
  size_t lines;
  size_t channels_per_line = 1;
  bool lines_are_columns = false;

  Selection read(Rows channels) const;
};

}  // namespace isoline::checkpoint
