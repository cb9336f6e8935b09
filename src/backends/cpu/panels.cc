#include "backends/cpu/panels.h"

#include <algorithm>
#include <cstring>
#include <limits>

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
  const auto kept = static_cast<Pair>(odd ? std::numeric_limits<Element>::max() : 0);
  const unsigned shift = odd ? 8 * sizeof(Element) : 0;
  for (size_t i = 0; i < count; ++i) {
    Element element = 0;
    Pair pair = 0;
    std::memcpy(&element, elements + i * sizeof element, sizeof element);
    std::memcpy(&pair, pairs + i * sizeof pair, sizeof pair);
    pair = static_cast<Pair>((pair & kept) | Pair{element} << shift);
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

void Panels::prefetch_across(size_t k) const {
  for (size_t index = 0; index < count(); ++index) {
    for (size_t at = bytes_for(k); at < bytes_for(k + 1); at += 64) {
      __builtin_prefetch(panel(index) + at, 1);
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
