#include "checkpoint/weight.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>

#include "base/random.h"

namespace isoline::checkpoint {

void Weight::read_rows(size_t first, size_t count, DType dtype, std::vector<std::byte>& out) const {
  out.resize(count * columns_ * size_of(dtype));
  if (dtype == dtype_) {
    reader_(first * columns_, out);
  } else {
    narrow(read_rows(first, count).values(), dtype, out.data());
  }
}

Matrix Weight::read_rows(size_t first, size_t count) const {
  std::vector<std::byte> stored(count * columns_ * size_of(dtype_));
  reader_(first * columns_, stored);
  Matrix matrix(count, columns_);
  widen(dtype_, stored.data(), matrix.values());
  return matrix;
}

std::vector<float> Weight::read_all() const {
  const Matrix matrix = read_rows(0, rows_);
  return {matrix.values().begin(), matrix.values().end()};
}

bool same_values(const Weight& a, const Weight& b) {
  constexpr size_t kRowsAtOnce = 64;
  if (a.rows() != b.rows() || a.columns() != b.columns()) return false;
  const DType common = a.dtype() == b.dtype() ? a.dtype() : DType::kF32;
  std::vector<std::byte> from_a;
  std::vector<std::byte> from_b;
  for (size_t row = 0; row < a.rows(); row += kRowsAtOnce) {
    const size_t count = std::min(kRowsAtOnce, a.rows() - row);
    a.read_rows(row, count, common, from_a);
    b.read_rows(row, count, common, from_b);
    if (std::memcmp(from_a.data(), from_b.data(), from_a.size()) != 0) return false;
  }
  return true;
}

namespace {

// Each random byte picks one of 256 evenly spaced levels, so a draw makes eight elements.
template <size_t kElementBytes>
void fill_with_levels(const RandomStream& random, const std::vector<std::byte>& levels,
                      size_t first, std::span<std::byte> out) {
  uint64_t bits = random.bits(first / 8) >> (first % 8 * 8);
  for (size_t i = 0; i < out.size() / kElementBytes; ++i, bits >>= 8U) {
    if ((first + i) % 8 == 0) bits = random.bits((first + i) / 8);
    std::memcpy(&out[i * kElementBytes], &levels[(bits & 0xFFU) * kElementBytes], kElementBytes);
  }
}

}  // namespace

Weight random_weight(std::string name, DType dtype, size_t rows, size_t columns) {
  const float centre = rows == 1 ? 1.0F : 0.0F;
  const float reach = rows == 1 ? 0.5F : std::sqrt(3.0F / static_cast<float>(columns));
  std::array<float, 256> values{};
  for (size_t i = 0; i < values.size(); ++i) {
    values[i] = centre + reach * (static_cast<float>(i) - 127.5F) / 128.0F;
  }
  std::vector<std::byte> levels(values.size() * size_of(dtype));
  narrow(values, dtype, levels.data());

  const auto fill = size_of(dtype) == 2 ? fill_with_levels<2> : fill_with_levels<4>;
  Weight::Reader reader = std::bind_front(fill, RandomStream(name), std::move(levels));
  return {std::move(name), dtype, rows, columns, std::move(reader)};
}

}  // namespace isoline::checkpoint
