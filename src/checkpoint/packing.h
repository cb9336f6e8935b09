#pragma once

#include <memory>
#include <vector>

#include "base/mapped_file.h"

// How a matrix lies in memory, in a few numbers. A backend describes its own layouts this way, and
// a compiled model records them, so the layouts can change and old files stay readable.
namespace isoline::checkpoint {

// Spells an index in mixed radix, lowest digit first. Each digit moves by its own number of bits.
struct Digit {
  size_t radix;  // Zero for the last, which takes all that is left.
  size_t stride;

  bool operator==(const Digit&) const = default;
};
using Digits = std::vector<Digit>;

inline size_t offset_of(size_t index, const Digits& digits) {
  size_t bits = 0;
  for (const auto& [radix, stride] : digits) {
    bits += (radix == 0 ? index : index % radix) * stride;
    index = radix == 0 ? 0 : index / radix;
  }
  return bits;
}

// Element i of a panel's row r starts at bit first + offset_of(r, by_row) + offset_of(i, by_index).
struct Field {
  size_t first = 0;
  Digits by_row;
  Digits by_index;

  bool operator==(const Field&) const = default;
};

// A matrix is consecutive panels of rows. Fields that its format lacks are empty.
struct PanelLayout {
  size_t panel_rows = 1;
  size_t panel_bytes = 0;
  // Codes are indexed by *place*. Group g's columns, in order, have those from g * group_places on.
  size_t group_places = 0;
  Field values;  // Or codes.
  Field scales;
  Field zeros;
  Field factors;
  bool wide_scales = false;  // Scales are float32, whatever the format's type.
  size_t scale_gain = 1;     // Scales are stored times this power of two.
  Field high_bits;
  Field offsets;
  Field sub_scales;
  Field sub_offsets;

  bool operator==(const PanelLayout&) const = default;
};

// Where a weight's panels are.
struct Packing {
  std::shared_ptr<const PanelLayout> layout;
  std::shared_ptr<const MappedFile> file;
  const std::byte* data;
  bool in_place;  // Whether a backend with the same layout should use them there, or copy them.
};

}  // namespace isoline::checkpoint
