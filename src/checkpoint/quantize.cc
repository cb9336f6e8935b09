#include "checkpoint/quantize.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>

#include "base/error.h"
#include "base/float8.h"
#include "base/flush_denormals.h"
#include "checkpoint/rotation.h"

namespace isoline::checkpoint {
namespace {

constexpr size_t kRowsAtOnce = 8;
// Weights below this count as zero, which keeps every reciprocal finite.
constexpr float kNegligible = 1e-25F;

constexpr int32_t kNibbleMiddle = middle_of(Code::kUint4);

// Adding this rounds a float to a whole number, which the low bits then hold.
constexpr float kShifter = 0x1.8p23F;

// A super-block's groups are worked on side by side, so that the compiler can give each a lane.
constexpr size_t kGroup = kSuperBlock / kRotatedGroups;
using Lanes = std::array<float, kRotatedGroups>;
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

// The least BF16 that is no smaller.
float round_up_to_bf16(float size) {
  return std::bit_cast<float>((std::bit_cast<uint32_t>(size) + 0xFFFFU) & 0xFFFF'0000U);
}

// Each group's value that is furthest from zero.
Lanes extremes_of(const Groups& values) {
  Lanes low{};
  Lanes high{};
  for (const Lanes& part : values) {
    for (size_t g = 0; g < kRotatedGroups; ++g) {
      low[g] = smaller(low[g], part[g]);
      high[g] = larger(high[g], part[g]);
    }
  }
  for (size_t g = 0; g < kRotatedGroups; ++g) high[g] = high[g] >= -low[g] ? high[g] : low[g];
  return high;
}

Lanes squared_errors(const Groups& values, const Lanes& steps) {
  constexpr size_t kSums = 4;
  Lanes errors{};
  for (size_t g = 0; g < kRotatedGroups; ++g) {
    const float inverse = inverse_of(steps[g]);
    std::array<float, kSums> sums{};
#pragma GCC unroll 32
    for (size_t i = 0; i < kGroup; ++i) {
      const float level = shifted_level(values[i][g] * inverse, kNibbleMiddle) - kShifter;
      const float error = values[i][g] - level * steps[g];
      sums[i % kSums] += error * error;
    }
    errors[g] = (sums[0] + sums[1]) + (sums[2] + sums[3]);
  }
  return errors;
}

// Each group tries the sub-scale that maps its extreme to the lowest code and that one's two
// neighbours, and keeps the one that errs least.
Lanes choose_sub_scales(const Groups& values) {
  const Lanes extremes = extremes_of(values);
  Lanes best{};
  Lanes least;
  least.fill(INFINITY);
  for (const float change : {0.0F, -1.0F, 1.0F}) {
    Lanes tried;
    for (size_t g = 0; g < kRotatedGroups; ++g) {
      const float nearest = (extremes[g] / -kNibbleMiddle + kShifter) - kShifter;
      tried[g] = larger(nearest + change, kLeastRotatedSubScale);
    }
    const Lanes errors = squared_errors(values, tried);
    for (size_t g = 0; g < kRotatedGroups; ++g) {
      best[g] = errors[g] < least[g] ? tried[g] : best[g];
      least[g] = smaller(errors[g], least[g]);
    }
  }
  return best;
}

// These take the weights that share a scale, and return it.
float quantize_to_nibbles(std::span<const float> weights, float largest, uint8_t* codes,
                          uint8_t* sub_scales) {
  const float scale = round_up_to_bf16(largest / (-kLeastRotatedSubScale * kNibbleMiddle));
  const float normalizer = 1 / scale;
  std::array<float, kSuperBlock> normalized{};
  for (size_t i = 0; i < weights.size(); ++i) normalized[i] = weights[i] * normalizer;
  Groups values;
  for (size_t i = 0; i < kGroup; ++i) {
#pragma GCC unroll 8
    for (size_t g = 0; g < kRotatedGroups; ++g) values[i][g] = normalized[g * kGroup + i];
  }
  const Lanes chosen = choose_sub_scales(values);

  std::array<uint8_t, kSuperBlock> own{};
  for (size_t g = 0; g < ceil_div(weights.size(), kGroup); ++g) {
    sub_scales[g] = code_of(chosen[g], kSubScaleZero);
    const float inverse = inverse_of(chosen[g]);
    for (size_t i = g * kGroup; i < (g + 1) * kGroup; ++i)
      own[i] = code_of(normalized[i] * inverse, kNibbleMiddle);
  }
  std::copy_n(own.begin(), weights.size(), codes);
  return scale;
}

float quantize_to_bytes(std::span<const float> weights, float largest, uint8_t* codes) {
  constexpr int32_t kMiddle = middle_of(Code::kUint8);
  const float scale = round_up_to_bf16(largest / (kMiddle - 1));
  const float inverse = 1 / scale;
  for (size_t k = 0; k < weights.size(); ++k) codes[k] = code_of(weights[k] * inverse, kMiddle);
  return scale;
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

// Columns whose inputs have an outlying gain pass its square root on to their weights.
void smooth(std::span<const float> gains, std::span<float> factors) {
  constexpr float kOrdinaryExcess = 2;
  constexpr float kLargestExcess = 256;
  const FlushDenormals flush;
  float mean = 0;
  for (const float gain : gains) mean += std::abs(gain) / static_cast<float>(gains.size());
  for (size_t k = 0; k < gains.size(); ++k) {
    const float excess = std::abs(gains[k]) / mean;
    if (excess > kOrdinaryExcess) factors[k] /= std::sqrt(std::min(excess, kLargestExcess));
  }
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
    auto out = QuantizedRows::blank(format_, rows.size(), source_.columns());
    auto convert = &Quantizer::convert_row;
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx2")) convert = &Quantizer::convert_row_with_avx2;
#endif
    Matrix some;
    for (size_t i = 0; i < rows.size(); ++i) {
      if (i % kRowsAtOnce == 0) {
        some = source_.read_rows(rows.subspan(i, std::min(kRowsAtOnce, rows.size() - i)));
      }
      (this->*convert)(some.row(i % kRowsAtOnce), i, out);
    }
    return out;
  }

 private:
  // Writes row `index` of `out`.
  [[gnu::flatten]] void convert_row(std::span<float> row, size_t index, QuantizedRows& out) const {
    const std::span<float> scales = out.scales.row(index);
    uint8_t* codes = &out.codes[index * row.size()];
    if (format_.column_factors) {
      const std::span<const float> factors = format_.column_factors->get();
      for (size_t k = 0; k < row.size(); ++k) row[k] /= factors[k];
    }
    if (!format_.is_rotated) {
      const bool is_shared = rule_.granularity == Granularity::kTensor;
      scales[0] =
          quantize_whole(row, is_shared ? reach_.get() : reach_of(row, source_), rule_, codes);
      return;
    }
    rotate(row);
    const size_t run = format_.group * format_.groups_per_scale;
    for (size_t first = 0; first < row.size(); first += run) {
      const auto weights = row.subspan(first, std::min(run, row.size() - first));
      const float largest = reach_of(weights, source_);
      const size_t group = index * format_.groups(row.size()) + first / kGroup;
      scales[first / run] =
          format_.has_sub_scales()
              ? quantize_to_nibbles(weights, largest, codes + first, &out.sub_scales[group])
              : quantize_to_bytes(weights, largest, codes + first);
    }
  }

#ifdef __x86_64__
  // The same operations on wider vectors, and so the same bits.
  [[gnu::target("avx2"), gnu::flatten]] void convert_row_with_avx2(std::span<float> row,
                                                                   size_t index,
                                                                   QuantizedRows& out) const {
    convert_row(row, index, out);
  }
#endif

  Weight source_;
  Quantization format_;
  Rule rule_;
  Lazy<float> reach_;
};

}  // namespace

ColumnFactors balance_columns(std::vector<Weight> matrices, ReadGains read_gains) {
  return std::make_shared<const Lazy<std::vector<float>>>(
      [matrices = std::move(matrices), read_gains = std::move(read_gains)] {
        std::vector<float> factors = column_sizes(matrices);
        if (read_gains) smooth(read_gains(), factors);
        return factors;
      });
}

Weight quantize(const Weight& source, const Rule& rule, ColumnFactors balance) {
  Quantization format{rule.code, source.columns(), DType::kF32};
  if (rule.granularity >= Granularity::kRotated) format = rotated_format(rule.code);
  if (rule.granularity == Granularity::kRotatedChannel)
    format.group = round_up(source.columns(), kSuperBlock);
  format.column_factors = std::move(balance);
  return {source.name(), format, source.rows(), source.columns(),
          std::bind_front(&Quantizer::read, std::make_shared<Quantizer>(source, format, rule))};
}

}  // namespace isoline::checkpoint
