#pragma once

#include <cstddef>

namespace isoline {

// Consecutive columns, heads, rows or ranks.
struct Range {
  size_t first = 0;
  size_t count = 0;

  size_t end() const { return first + count; }
  bool contains(size_t index) const { return index >= first && index < end(); }
  // One of `parts` that are as even as can be.
  Range part(size_t index, size_t parts) const {
    const size_t start = count * index / parts;
    return {first + start, count * (index + 1) / parts - start};
  }
  Range times(size_t factor) const { return {first * factor, count * factor}; }
  bool operator==(const Range&) const = default;
};

}  // namespace isoline
