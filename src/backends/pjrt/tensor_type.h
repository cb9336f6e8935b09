#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <numeric>
#include <vector>

namespace isoline::backends::pjrt {

// Only types that every accelerator has. A cache holds narrow floats as their bits, since a
// compiler may otherwise widen all of it to update one row of it.
enum class Element : uint8_t { kBool, kU8, kU16, kU32, kI32, kF16, kBf16, kF32 };

constexpr size_t size_of(Element element) {
  using enum Element;
  if (element == kBool || element == kU8) return 1;
  return element == kU16 || element == kF16 || element == kBf16 ? 2 : 4;
}

constexpr bool is_float(Element element) { return element >= Element::kF16; }

using Dims = std::vector<size_t>;

struct TensorType {
  Element element = Element::kF32;
  Dims dims;

  size_t count() const {
    return std::reduce(dims.begin(), dims.end(), size_t{1}, std::multiplies());
  }
  size_t bytes() const { return count() * size_of(element); }
  auto operator<=>(const TensorType&) const = default;
};

}  // namespace isoline::backends::pjrt
