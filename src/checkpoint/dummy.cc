#include "checkpoint/dummy.h"

#include <array>
#include <cmath>
#include <cstring>

#include "base/float8.h"
#include "base/random.h"

namespace isoline::checkpoint {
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

// The root mean square of a random code's value.
float spread_of(Code code) {
  if (code == Code::kE4m3) return 100;
  if (code == Code::kIq4) return 70;
  return code == Code::kE2m1 ? 3 : 0.6F * static_cast<float>(middle_of(code));
}

QuantizedRows random_codes(const RandomStream& random, const Quantization& format, size_t columns,
                           Rows rows) {
  const size_t groups = format.groups(columns);
  const auto mask = static_cast<uint8_t>((1U << bits_of(format.code)) - 1);
  const float unit = 1 / (spread_of(format.code) * std::sqrt(static_cast<float>(columns)));
  constexpr uint64_t kRotatedSubScales = kLargestRotatedSubScale - kLeastRotatedSubScale;
  const float usual_sub_scale = format.is_rotated ? 9 : 32;
  const auto byte = [](uint64_t value) { return static_cast<uint8_t>(value); };
  const float middle = middle_of(format.code);
  auto out = QuantizedRows::blank(format, rows.size(), columns);
  for (size_t i = 0; i < rows.size(); ++i) {
    const RandomStream row(random.bits(rows[i]));
    for (size_t k = 0; k < columns; k += 8) {
      const uint64_t bits = row.bits(k);
      std::memcpy(&out.codes[i * columns + k], &bits, std::min<size_t>(8, columns - k));
    }
    for (size_t g = 0; g < groups; ++g) {
      auto scale = static_cast<float>(0.5 + row.uniform(8 * g + 1));
      if (!format.has_factors) scale *= unit;
      if (format.has_sub_scales()) scale /= usual_sub_scale;
      if (format.has_sub_scales() && format.is_rotated) {
        // Any but zero, which would hide the group's codes.
        const uint64_t own =
            kSubScaleZero + kLeastRotatedSubScale + row.bits(8 * g + 4) % kRotatedSubScales;
        out.sub_scales[i * groups + g] = byte(own < kSubScaleZero ? own : own + 1);
      } else if (format.has_sub_scales()) {
        const uint64_t own = kSubScaleZero + 16 + row.bits(8 * g + 4) % 32;
        const bool is_negative = !format.has_offsets && row.bits(8 * g + 5) % 2 == 0;
        out.sub_scales[i * groups + g] = byte(is_negative ? 256 - own : own);
        if (format.has_offsets)
          out.sub_offsets[i * groups + g] = byte(own - 2 + row.bits(8 * g + 6) % 4);
      }
      const size_t index = g / format.groups_per_scale;
      out.scales.row(i)[index] = round_to(format.scale_type, scale);
      if (format.has_offsets)
        out.offsets.row(i)[index] = round_to(format.scale_type, scale * (middle - 0.5F));
      if (format.has_zeros)
        out.zeros[i * groups + g] = byte(middle_of(format.code) - 2 + row.bits(8 * g + 2) % 4);
    }
    if (format.has_factors) out.factors[i] = unit * static_cast<float>(0.5 + row.uniform(3));
  }
  const bool has_nan = format.code == Code::kE4m3;
  for (uint8_t& code : out.codes) code &= has_nan && (code & 0x7FU) == kFloat8Nan ? 0 : mask;
  return out;
}

}  // namespace

Weight random_weight(std::string name, DType dtype, size_t rows, size_t columns, float gain) {
  const float centre = rows == 1 ? 1.0F : 0.0F;
  const float reach = rows == 1 ? 0.5F : gain * std::sqrt(3.0F / static_cast<float>(columns));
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

Weight random_weight(std::string name, const Quantization& format, size_t rows, size_t columns) {
  Weight::CodeReader reader = std::bind_front(random_codes, RandomStream(name), format, columns);
  return {std::move(name), format, rows, columns, std::move(reader)};
}

}  // namespace isoline::checkpoint
