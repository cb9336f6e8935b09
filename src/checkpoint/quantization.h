#pragma once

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
// where g is the group of column k.
namespace isoline::checkpoint {

enum class Code : uint8_t { kUint8, kUint4, kE2m1, kE4m3 };

constexpr size_t bits_of(Code code) { return code == Code::kUint4 || code == Code::kE2m1 ? 4 : 8; }
constexpr bool is_integer(Code code) { return code == Code::kUint8 || code == Code::kUint4; }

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

  size_t groups(size_t columns) const { return ceil_div(columns, group); }
  size_t group_of(size_t column) const {
    return reordering ? (*reordering)[column] : column / group;
  }
  size_t row_bytes(size_t columns) const;
  // Such as "int4 in groups of 128, with zero points".
  std::string describe(size_t columns) const;
};

// Rows of a matrix, in ascending order.
using Rows = std::span<const size_t>;

std::vector<size_t> consecutive_rows(size_t first, size_t count);

struct QuantizedRows {
  std::vector<uint8_t> codes;  // [rows][columns]
  Matrix scales;               // [rows][groups]
  std::vector<uint8_t> zeros;  // [rows][groups], if the format has them.
  std::vector<float> factors;  // [rows], if the format has them.
  float divisor = 1;           // Apart from the factors, since dividing rounds differently.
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
