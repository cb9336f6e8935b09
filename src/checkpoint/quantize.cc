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

// The vectors that every CPU has.
constexpr size_t kLanes = 4;
using Floats = float __attribute__((vector_size(kLanes * sizeof(float))));
using Group = std::array<Floats, kGroup / kLanes>;

template <typename T>
T larger(T a, T b) {
  return a > b ? a : b;
}

template <typename T>
T smaller(T a, T b) {
  return a < b ? a : b;
}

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

void write_integers(std::span<const float> values, float scale, int32_t middle, uint8_t* codes) {
  const float inverse = scale == 0 ? 0 : 1 / scale;
  for (size_t i = 0; i < values.size(); ++i) {
    const float level = shifted_level(values[i] * inverse, middle);
    codes[i] = static_cast<uint8_t>(std::bit_cast<int32_t>(level) + middle);
  }
}

// The value that is furthest from zero.
float extreme_of(const Group& values) {
  Floats low{};
  Floats high{};
  for (const Floats& part : values) {
    low = smaller(low, part);
    high = larger(high, part);
  }
  const float least = std::min({low[0], low[1], low[2], low[3]});
  const float most = std::max({high[0], high[1], high[2], high[3]});
  return most >= -least ? most : least;
}

// The values are at most one in size. Large ones count for more: clipping them costs a model more
// than their share of the error suggests.
float weighted_error(const Group& values, float extreme, float scale, int32_t middle) {
  const float inverse = scale == 0 ? 0 : 1 / scale;
  const Floats lowest = Floats{} - static_cast<float>(middle);
  const Floats highest = -lowest - 1;
  const float least_weight = extreme * extreme / 6;
  Floats sums{};
#pragma GCC unroll 8
  for (const Floats& part : values) {
    const Floats steps = smaller(larger(part * inverse, lowest), highest);
    const Floats error = part - ((steps + kShifter) - kShifter) * scale;
    sums += error * error * (part * part + least_weight);
  }
  return (sums[0] + sums[1]) + (sums[2] + sums[3]);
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

  for (size_t g = 0; g < scales.size(); ++g) {
    const size_t count = std::min(kGroup, row.size() - g * kGroup);
    std::array<float, kGroup> normalized{};
    for (size_t i = 0; i < count; ++i) normalized[i] = row[g * kGroup + i] * normalizer;
    const auto values = std::bit_cast<Group>(normalized);
    const float extreme = extreme_of(values);

    float least = INFINITY;
    for (const float trial : trials) {
      const float scale = round_to(format.scale_type, -extreme * kLargestScale * trial);
      const float error = weighted_error(values, extreme, scale * unit, middle);
      scales[g] = error < least ? scale : scales[g];
      least = std::min(least, error);
    }
    write_integers({normalized.data(), count}, scales[g] * unit, middle, codes + g * kGroup);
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
  write_integers(row, scale, middle_of(rule.code), codes);
  return scale;
}

float reach_of(std::span<const float> values, const Weight& source) {
  const float largest = largest_size(values);
  if (!std::isfinite(largest)) fail("tensor {} is not finite", source.name());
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
    Matrix some;
    for (size_t i = 0; i < rows.size(); ++i) {
      if (i % kRowsAtOnce == 0) {
        some = source_.read_rows(rows.subspan(i, std::min(kRowsAtOnce, rows.size() - i)));
      }
      const std::span<float> row = some.row(i % kRowsAtOnce);
      if (format_.column_factors) {
        std::ranges::transform(row, format_.column_factors->get(), row.begin(), std::divides());
      }
      const float largest =
          rule_.granularity == Granularity::kTensor ? reach_.get() : reach_of(row, source_);
      uint8_t* codes = &out.codes[i * columns];
      if (rule_.granularity == Granularity::kSmallGroup) {
        out.factors.push_back(quantize_groups(row, largest, format_, out.scales.row(i), codes));
      } else {
        out.scales.row(i)[0] = quantize_whole(row, largest, rule_, codes);
      }
    }
    return out;
  }

 private:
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
