#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "base/arithmetic.h"
#include "base/dtype.h"
#include "base/lazy.h"
#include "base/matrix.h"

// The one form that every quantization scheme is read into, without changing a stored value:
//
//   W[n][k] = (value(code[n][k]) - zero[n][g]) * (scale[n][g] * factor[n] / divisor) * column[k]
//
// where g is the group of column k. In a rotated format, each row is unrotated before the column
// factors. A format with offsets has no zeros and no factors:
//
//   W[n][k] = code[n][k] * scale[n][g] - offset[n][g]
namespace isoline::checkpoint {

enum class Code : uint8_t { kUint8, kUint4, kE2m1, kE4m3, kUint3, kUint5, kUint6, kIq4 };

// GGUF's IQ4 codes stand for these, less 128.
inline constexpr std::array<uint8_t, 16> kIq4Levels{1,   24,  45,  63,  79,  93,  106, 118,
                                                    129, 141, 153, 166, 181, 197, 217, 241};

constexpr size_t bits_of(Code code) {
  switch (code) {
    case Code::kUint3: return 3;
    case Code::kUint5: return 5;
    case Code::kUint6: return 6;
    case Code::kUint8:
    case Code::kE4m3: return 8;
    default: return 4;
  }
}
// Once packed, a code is a byte or a nibble, and any further bits lie apart.
constexpr size_t low_bits_of(Code code) { return bits_of(code) == 8 ? 8 : 4; }
constexpr size_t high_bits_of(Code code) {
  return bits_of(code) > low_bits_of(code) ? bits_of(code) - 4 : 0;
}
constexpr bool is_integer(Code code) {
  return code != Code::kE2m1 && code != Code::kE4m3 && code != Code::kIq4;
}

// With sub-scales, the groups of this many columns share one stored scale and offset. Each group
// multiplies them by bytes of its own, less kSubScaleZero.
inline constexpr size_t kSuperBlock = 256;
inline constexpr int kSubScaleZero = 128;

// The zero of a symmetric format.
constexpr uint8_t middle_of(Code code) {
  return static_cast<uint8_t>(is_integer(code) ? 1U << (bits_of(code) - 1) : 0);
}

// Shared by the matrices that have the same ones.
using ColumnFactors = std::shared_ptr<const Lazy<std::vector<float>>>;

struct Quantization {
  Code code;
  size_t group;      // The most columns that share a scale.
  DType scale_type;  // Holds every scale exactly.
  bool has_zeros = false;
  bool has_factors = false;
  // The group of each column, if that is not k / group.
  std::shared_ptr<const std::vector<uint32_t>> reordering;
  ColumnFactors column_factors;  // Null for ones.
  bool has_offsets = false;      // They have the scales' type.
  size_t groups_per_scale = 1;   // More than one if there are sub-scales.
  bool is_rotated = false;       // See rotation.h.

  bool has_sub_scales() const { return groups_per_scale > 1; }
  size_t groups(size_t columns) const { return ceil_div(columns, group); }
  size_t stored_scales(size_t columns) const { return ceil_div(groups(columns), groups_per_scale); }
  size_t group_of(size_t column) const {
    return reordering ? (*reordering)[column] : column / group;
  }
  size_t row_bytes(size_t columns) const;
  // Such as "int4 in groups of 128 with zero points".
  std::string describe(size_t columns) const;
};

// isoline's own formats, for kUint8 and kUint4. They are rotated, and have one scale for a
// super-block; bytes may have one for several. That is a BF16, so unrotating a row is exact.
// Nibbles also have sub-scales, in a range that keeps (code - zero) * sub-scale within a byte.
Quantization rotated_format(Code code);
inline constexpr size_t kRotatedGroups = 8;
inline constexpr int kLeastRotatedSubScale = -15;
inline constexpr int kLargestRotatedSubScale = 16;

// Rows of a matrix, in ascending order.
using Rows = std::span<const size_t>;

std::vector<size_t> consecutive_rows(size_t first, size_t count);

struct QuantizedRows {
  std::vector<uint8_t> codes;        // [rows][columns]
  Matrix scales;                     // [rows][stored scales]
  std::vector<uint8_t> zeros;        // [rows][groups], if the format has them.
  std::vector<float> factors;        // [rows], if the format has them.
  float divisor = 1;                 // Apart from the factors, since dividing rounds differently.
  Matrix offsets;                    // As the scales, if the format has them.
  std::vector<uint8_t> sub_scales;   // [rows][groups], if the format has them.
  std::vector<uint8_t> sub_offsets;  // Likewise.

  // Zeroed, with room for all that the format has.
  static QuantizedRows blank(const Quantization& format, size_t rows, size_t columns);

  // Of one group, with its sub-scale and its row's factor.
  float scale_of(const Quantization& format, size_t row, size_t group) const;
  float offset_of(const Quantization& format, size_t row, size_t group) const;
};

Matrix dequantize(const Quantization& format, const QuantizedRows& rows);

// What an FP8 cache divides each head's keys and values by. Empty if the checkpoint does not say.
struct CacheScales {
  std::vector<float> keys;
  std::vector<float> values;

  float key(size_t head) const { return keys.empty() ? 1 : keys[head]; }
  float value(size_t head) const { return values.empty() ? 1 : values[head]; }
};

}  // namespace isoline::checkpoint
