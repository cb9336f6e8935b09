#pragma once

#include <span>
#include <vector>

#include "backends/cuda/allocator.h"

namespace isoline::backends::cuda {

// Appends an array to bytes that go to the GPU in one copy, and returns its offset.
template <typename T>
uint32_t append_array(std::vector<std::byte>& bytes, const std::vector<T>& array) {
  const size_t offset = round_up(bytes.size(), 16);
  const std::span<const std::byte> more = std::as_bytes(std::span(array));
  bytes.resize(offset + more.size());
  std::ranges::copy(more, bytes.begin() + static_cast<ptrdiff_t>(offset));
  return u32(offset);
}

}  // namespace isoline::backends::cuda
