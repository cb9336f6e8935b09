#include "checkpoint/quantize.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>

#include "base/error.h"
#include "base/float8.h"
#include "base/flush_denormals.h"

namespace isoline::checkpoint {
namespace {

constexpr size_t kGroup = 32;
constexpr size_t kRowsAtOnce = 8;
// Weights below this count as zero, which keeps every reciprocal finite.
constexpr float kNegligible = 1e-25F;

// Each group tries these multiples of the scale that maps its extreme to the lowest code, and keeps
// the one that errs least. That makes up for the coarse scales of the 4-bit format.
constexpr std::array kNibbleTrials{0.92F, 1.0F, 1.09F};
constexpr std::array kByteTrials{1.0F, 1.007F, 1.014F, 1.021F};

// Adding this rounds a float to a whole number, which the low bits then hold.
constexpr float kShifter = 0x1.8p23F;

// Groups are worked on side by side, so that the compiler can give each a lane of a vector.
constexpr size_t kLanes = 8;
using Lanes = std::array<float, kLanes>;
using Groups = std::array<Lanes, kGroup>;

// Unlike std::max and std::min, these become one instruction.
float larger(float a, float b) { return a > b ? a : b; }
float smaller(float a, float b) { return a < b ? a : b; }

// Compared as integers, a NaN is the largest of all.
float largest_size(std::span<const float> values) {
  int32_t largest = 0;
  for (const float value : values) {
    largest = std::max(largest, std::bit_cast<int32_t>(value) & INT32_MAX);
  }
  return std::bit_cast<float>(largest);
}

// The whole number nearest to `steps` that a code with this middle holds, plus kShifter.
float shifted_level(float steps, int32_t middle) {
  constexpr auto kZero = std::bit_cast<int32_t>(kShifter);
  const auto level = std::bit_cast<int32_t>(steps + kShifter);
  return std::bit_cast<float>(std::min(std::max(level, kZero - middle), kZero + middle - 1));
}

// Of a scale that is zero or far from the ends of the range.
float inverse_of(float scale) {
  const uint32_t is_some = std::bit_cast<uint32_t>(scale) << 1U != 0 ? ~0U : 0;
  return std::bit_cast<float>(std::bit_cast<uint32_t>(1 / scale) & is_some);
}

uint8_t code_of(float steps, int32_t middle) {
  return static_cast<uint8_t>(std::bit_cast<int32_t>(shifted_level(steps, middle)) + middle);
}

// As round_to does for E4M3 or float16, within their range, but without a branch.
float round_scale(float scale, DType type) {
  const float smallest_normal = type == DType::kE4m3 ? 0x1p-6F : 0x1p-14F;
  const float dropped = type == DType::kE4m3 ? 0x1p20F : 0x1p13F;
  const auto power = std::bit_cast<float>(std::bit_cast<uint32_t>(scale) & 0x7F80'0000U);
  const float shifter = larger(power, smallest_normal) * dropped;
  return std::copysign((std::abs(scale) + shifter) - shifter, scale);
}

// Each group's value that is furthest from zero.
Lanes extremes_of(const Groups& values) {
  Lanes low{};
  Lanes high{};
  for (const Lanes& part : values) {
    for (size_t g = 0; g < kLanes; ++g) {
      low[g] = smaller(low[g], part[g]);
      high[g] = larger(high[g], part[g]);
    }
  }
  for (size_t g = 0; g < kLanes; ++g) high[g] = high[g] >= -low[g] ? high[g] : low[g];
  return high;
}

// The values are at most one in size. Large ones count for more: clipping them costs a model more
// than their share of the error suggests.
Lanes weighted_errors(const Groups& values, const Lanes& extremes, const Lanes& steps,
                      int32_t middle) {
  constexpr size_t kSums = 4;
  Lanes errors{};
  for (size_t g = 0; g < kLanes; ++g) {
    const float inverse = inverse_of(steps[g]);
    const float least_weight = extremes[g] * extremes[g] / 6;
    std::array<float, kSums> sums{};
#pragma GCC unroll 32
    for (size_t i = 0; i < kGroup; ++i) {
      const float value = values[i][g];
      const float level = shifted_level(value * inverse, middle) - kShifter;
      const float error = value - level * steps[g];
      sums[i % kSums] += error * error * (value * value + least_weight);
    }
    errors[g] = (sums[0] + sums[1]) + (sums[2] + sums[3]);
  }
  return errors;
}

// Returns the row's factor, which brings the largest scale near the top of E4M3's range.
float quantize_groups(std::span<const float> row, float largest, const Quantization& format,
                      std::span<float> scales, uint8_t* codes) {
  constexpr float kLargestScale = 384;
  const int32_t middle = middle_of(format.code);
  const float unit = 1 / (kLargestScale * static_cast<float>(middle));
  const float normalizer = 1 / largest;
  std::span<const float> trials = kByteTrials;
  if (format.code == Code::kUint4) trials = kNibbleTrials;

  for (size_t first = 0; first < scales.size(); first += kLanes) {
    const size_t start = first * kGroup;
    const size_t count = std::min(kLanes * kGroup, row.size() - start);
    std::array<float, kLanes * kGroup> normalized{};
    for (size_t i = 0; i < count; ++i) normalized[i] = row[start + i] * normalizer;
    Groups values;
    for (size_t i = 0; i < kGroup; ++i) {
#pragma GCC unroll 8
      for (size_t g = 0; g < kLanes; ++g) values[i][g] = normalized[g * kGroup + i];
    }
    const Lanes extremes = extremes_of(values);

    Lanes best{};
    Lanes least;
    least.fill(INFINITY);
    for (const float trial : trials) {
      Lanes tried;
      Lanes steps;
      for (size_t g = 0; g < kLanes; ++g) {
        tried[g] = round_scale(-extremes[g] * kLargestScale * trial, format.scale_type);
        steps[g] = tried[g] * unit;
      }
      const Lanes errors = weighted_errors(values, extremes, steps, middle);
      for (size_t g = 0; g < kLanes; ++g) {
        best[g] = errors[g] < least[g] ? tried[g] : best[g];
        least[g] = smaller(errors[g], least[g]);
      }
    }

    std::array<uint8_t, kLanes * kGroup> own{};
    for (size_t g = 0; g < kLanes; ++g) {
      const float inverse = inverse_of(best[g] * unit);
      for (size_t i = g * kGroup; i < (g + 1) * kGroup; ++i)
        own[i] = code_of(normalized[i] * inverse, middle);
    }
    std::copy_n(own.begin(), count, codes + start);
    std::copy_n(best.begin(), std::min(kLanes, scales.size() - first), &scales[first]);
  }
  return largest * unit;
}

// Returns the scale.
float quantize_whole(std::span<const float> row, float largest, const Rule& rule, uint8_t* codes) {
  if (rule.code == Code::kE4m3) {
    const float scale = largest / rule.top.value_or(kE4m3Format.max);
    for (size_t k = 0; k < row.size(); ++k) codes[k] = to_float8<kE4m3Format>(row[k] / scale);
    return scale;
  }
  const float scale = largest / rule.top.value_or(middle_of(rule.code) - 1);
  const float inverse = inverse_of(scale);
  const int32_t middle = middle_of(rule.code);
  for (size_t k = 0; k < row.size(); ++k) codes[k] = code_of(row[k] * inverse, middle);
  return scale;
}

// Kept out of the functions that inline all they call.
[[noreturn, gnu::noinline]] void refuse_infinite(const Weight& source) {
  fail("tensor {} is not finite", source.name());
}

float reach_of(std::span<const float> values, const Weight& source) {
  const float largest = largest_size(values);
  if (!std::isfinite(largest)) refuse_infinite(source);
  return std::max(largest, kNegligible);
}

float reach_of(const Weight& source) {
  float largest = 0;
  for (size_t row = 0; row < source.rows(); ++row) {
    largest = std::max(largest, reach_of(source.read_rows(row, 1).values(), source));
  }
  return largest;
}

// The root mean square of each column, over a sample of rows that all count alike.
std::vector<float> column_sizes(const std::vector<Weight>& matrices) {
  constexpr size_t kSampleRows = 256;
  constexpr double kSmallest = 1.0 / 16;
  const FlushDenormals flush;
  std::vector<double> shares(matrices.front().columns());
  for (const Weight& matrix : matrices) {
    const size_t count = std::min(kSampleRows, matrix.rows());
    for (size_t i = 0; i < count; ++i) {
      const Matrix stored = matrix.read_rows(i * matrix.rows() / count, 1);
      const std::span<const float> row = stored.row(0);
      if (reach_of(row, matrix) == kNegligible) continue;
      double squares = 0;
      for (const double value : row) squares += value * value;
      const double weight = 1 / (squares * static_cast<double>(count * matrices.size()));
      for (size_t k = 0; k < row.size(); ++k) shares[k] += double{row[k]} * row[k] * weight;
    }
  }
  std::vector<float> sizes(shares.size());
  std::ranges::transform(shares, sizes.begin(), [&](double share) {
    return static_cast<float>(
        std::max(std::sqrt(share * static_cast<double>(shares.size())), kSmallest));
  });
  return sizes;
}

class Quantizer {
 public:
  Quantizer(const Weight& source, Quantization format, const Rule& rule)
      : source_(source),
        format_(std::move(format)),
        rule_(rule),
        reach_([this] { return reach_of(source_); }) {}

  QuantizedRows read(Rows rows) const {
    const FlushDenormals flush;
    const size_t columns = source_.columns();
    QuantizedRows out;
    out.codes.resize(rows.size() * columns);
    out.scales = Matrix(rows.size(), format_.groups(columns));
    auto convert = &Quantizer::convert_row;
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx2")) convert = &Quantizer::convert_row_with_avx2;
#endif
    Matrix some;
    for (size_t i = 0; i < rows.size(); ++i) {
      if (i % kRowsAtOnce == 0) {
        some = source_.read_rows(rows.subspan(i, std::min(kRowsAtOnce, rows.size() - i)));
      }
      const float factor =
          (this->*convert)(some.row(i % kRowsAtOnce), out.scales.row(i), &out.codes[i * columns]);
      if (format_.has_factors) out.factors.push_back(factor);
    }
    return out;
  }

 private:
  // Returns the row's factor, if it has one.
  [[gnu::flatten]] float convert_row(std::span<float> row, std::span<float> scales,
                                     uint8_t* codes) const {
    if (format_.column_factors) {
      const std::span<const float> factors = format_.column_factors->get();
      for (size_t k = 0; k < row.size(); ++k) row[k] /= factors[k];
    }
    const float largest =
        rule_.granularity == Granularity::kTensor ? reach_.get() : reach_of(row, source_);
    if (format_.has_factors) return quantize_groups(row, largest, format_, scales, codes);
    scales[0] = quantize_whole(row, largest, rule_, codes);
    return 1;
  }

#ifdef __x86_64__
  // The same operations on wider vectors, and so the same bits.
  [[gnu::target("avx2"), gnu::flatten]] float convert_row_with_avx2(std::span<float> row,
                                                                    std::span<float> scales,
                                                                    uint8_t* codes) const {
    return convert_row(row, scales, codes);
  }
#endif

  Weight source_;
  Quantization format_;
  Rule rule_;
  Lazy<float> reach_;
};

}  // namespace

ColumnFactors balance_columns(std::vector<Weight> matrices) {
  return std::make_shared<const Lazy<std::vector<float>>>(
      std::bind_front(column_sizes, std::move(matrices)));
}

Weight quantize(const Weight& source, const Rule& rule, ColumnFactors balance) {
  Quantization format{rule.code, source.columns(), DType::kF32};
  if (rule.granularity == Granularity::kSmallGroup) {
    format = {rule.code, kGroup, rule.code == Code::kUint4 ? DType::kE4m3 : DType::kF16};
    format.has_factors = true;
  }
  format.column_factors = std::move(balance);
  return {source.name(), format, source.rows(), source.columns(),
          std::bind_front(&Quantizer::read, std::make_shared<Quantizer>(source, format, rule))};
}

}  // namespace isoline::checkpoint
