#include "backends/cpu/panels.h"

#include <algorithm>
#include <cstring>

namespace isoline::backends::cpu {
namespace {

// A unit is what one channel holds at one step along the depth: an element, or a pair.
template <size_t kUnit>
void transpose(const std::byte* rows, size_t count, size_t row_bytes, std::byte* panel) {
  constexpr size_t kStep = kPanelWidth * kUnit;
  constexpr size_t kUnitsAtOnce = 32;  // Keeps both sides of the copy in L1.
  const size_t units = row_bytes / kUnit;
  for (size_t first = 0; first < units; first += kUnitsAtOnce) {
    const size_t end = std::min(units, first + kUnitsAtOnce);
    for (size_t row = 0; row < count; ++row) {
      for (size_t unit = first; unit < end; ++unit) {
        std::memcpy(panel + unit * kStep + row * kUnit, rows + row * row_bytes + unit * kUnit,
                    kUnit);
      }
    }
  }
  for (size_t row = 0; row < count && row_bytes % kUnit != 0; ++row) {
    std::memcpy(panel + units * kStep + row * kUnit, rows + row * row_bytes + units * kUnit,
                row_bytes % kUnit);
  }
}

template <typename Element, typename Pair>
void write_half_of_pairs(const std::byte* elements, size_t count, bool odd, std::byte* pairs) {
  for (size_t i = 0; i < count; ++i) {
    Element element = 0;
    Pair pair = 0;
    std::memcpy(&element, elements + i * sizeof element, sizeof element);
    if (odd) std::memcpy(&pair, pairs + i * sizeof pair, sizeof pair);
    constexpr size_t kBits = 8 * sizeof element;
    pair = odd ? static_cast<Pair>(static_cast<Element>(pair) | Pair{element} << kBits) : element;
    std::memcpy(pairs + i * sizeof pair, &pair, sizeof pair);
  }
}

}  // namespace

void Panels::write_channels(size_t first, size_t count, const std::byte* elements) const {
  const size_t unit = size_of(dtype) * interleave_of(dtype);
  const auto copy = unit == 4 ? transpose<4> : transpose<2>;
  copy(elements, count, depth * size_of(dtype),
       panel(first / kPanelWidth) + first % kPanelWidth * unit);
}

void Panels::write_across(size_t k, const std::byte* elements) const {
  for (size_t first = 0; first < channels; first += kPanelWidth) {
    const size_t width = std::min(kPanelWidth, channels - first);
    const std::byte* from = elements + first * size_of(dtype);
    std::byte* to = panel(first / kPanelWidth) + bytes_for(k - k % interleave_of(dtype));
    if (dtype == DType::kBf16) {
      write_half_of_pairs<uint16_t, uint32_t>(from, width, k % 2 == 1, to);
    } else if (is_float8(dtype)) {
      write_half_of_pairs<uint8_t, uint16_t>(from, width, k % 2 == 1, to);
    } else {
      std::memcpy(to, from, width * size_of(dtype));
    }
  }
}

void Panels::read_channel(size_t channel, std::span<float> out) const {
  const size_t interleave = interleave_of(dtype);
  const std::byte* start =
      panel(channel / kPanelWidth) + channel % kPanelWidth * interleave * size_of(dtype);
  for (size_t k = 0; k < depth; k += interleave) {
    widen(dtype, start + bytes_for(k), out.subspan(k, std::min(interleave, depth - k)));
  }
}

}  // namespace isoline::backends::cpu
