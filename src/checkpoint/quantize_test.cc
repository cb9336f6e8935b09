#include "checkpoint/quantize.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <cmath>

#include "checkpoint/rotation.h"
#include "support/errors.h"
#include "support/numbers.h"

namespace isoline::checkpoint {
namespace {

using namespace isoline::test;

constexpr size_t kGroup = 32;

// Roughly normal, as trained weights are.
// More terms bring the tails closer to a normal distribution's.
Matrix bell_shaped(size_t rows, size_t columns, size_t terms = 6) {
  Numbers numbers(0);
  Matrix matrix(rows, columns);
  for (float& value : matrix.values()) {
    for (const float part : numbers.ordinary(terms, 0.02)) value += part;
  }
  return matrix;
}

double largest_of(std::span<const float> values) {
  const auto [low, high] = std::ranges::minmax(values);
  return std::max(-low, high);
}

std::span<const float> group_around(std::span<const float> row, size_t column,
                                    size_t size = kGroup) {
  const size_t first = column / size * size;
  return row.subspan(first, std::min(size, row.size() - first));
}

struct Case {
  const char* name;
  Rule rule;
};

class Quantized : public ::testing::TestWithParam<Case> {
 protected:
  Weight quantized() const { return quantize(weight_of("up_proj", source), rule); }

  // As the codes see it.
  Matrix stored(Matrix matrix) const {
    for (size_t row = 0; rule.granularity >= Granularity::kRotated && row < matrix.rows(); ++row)
      rotate(matrix.row(row));
    return matrix;
  }

  double allowed_error(const Matrix& exact, size_t row, size_t column) const {
    const bool per_tensor = rule.granularity == Granularity::kTensor;
    const double largest = largest_of(per_tensor ? exact.values() : exact.row(row));
    if (rule.granularity == Granularity::kRotatedChannel) return largest / 250;
    if (rule.granularity == Granularity::kRotated) {
      const double shared = largest_of(group_around(exact.row(row), column, kSuperBlock));
      if (rule.code == Code::kUint8) return shared / 250;
      // At worst the extreme's opposite is clipped, under a sub-scale that came out small.
      return largest_of(group_around(exact.row(row), column)) / 8 + shared / 11;
    }
    if (rule.code != Code::kE4m3) return largest / (rule.code == Code::kUint4 ? 7 : 127) * 0.5001;
    return std::max(std::abs(exact.row(row)[column]) * 0x1p-4,
                    largest / rule.top.value_or(448) * 0x1.001p-10);
  }

  void expect_within_bounds() const {
    const Matrix result = stored(quantized().read_rows(0, source.rows()));
    const Matrix exact = stored(source);
    for (size_t row = 0; row < source.rows(); ++row) {
      for (size_t k = 0; k < source.columns(); ++k) {
        ASSERT_NEAR(result.row(row)[k], exact.row(row)[k], allowed_error(exact, row, k))
            << "row " << row << ", column " << k;
      }
    }
  }

  const Rule rule = GetParam().rule;
  Matrix source = bell_shaped(21, kSuperBlock + 3 * kGroup + 5);
};

INSTANTIATE_TEST_SUITE_P(, Quantized,
                         ::testing::ValuesIn(std::vector<Case>{
                             {"Fp8PerTensor", {Code::kE4m3, Granularity::kTensor}},
                             {"Fp8PerChannel", {Code::kE4m3, Granularity::kChannel}},
                             {"Fp8UpTo240", {Code::kE4m3, Granularity::kChannel, 240}},
                             {"Int8PerTensor", {Code::kUint8, Granularity::kTensor}},
                             {"Int8PerChannel", {Code::kUint8, Granularity::kChannel}},
                             {"RotatedInt8", {Code::kUint8, Granularity::kRotated}},
                             {"RotatedInt8PerChannel",
                              {Code::kUint8, Granularity::kRotatedChannel}},
                             {"Int4PerChannel", {Code::kUint4, Granularity::kChannel}},
                             {"RotatedInt4", {Code::kUint4, Granularity::kRotated}},
                         }),
                         [](const auto& each) { return each.param.name; });

TEST_P(Quantized, ErrsLittleAtAnyMagnitude) {
  for (const float factor : {1.0F, 1e-20F, 1e30F, 1e28F}) {
    for (float& value : source.values()) value *= factor;
    expect_within_bounds();
  }
}

TEST_P(Quantized, AnOutlierCostsOnlyWhatSharesItsScale) {
  for (size_t row = 0; row < source.rows(); ++row) {
    source.row(row)[5 * row] = std::ldexp(row % 2 == 0 ? 1.0F : -1.0F, static_cast<int>(row));
  }
  expect_within_bounds();
}

TEST_P(Quantized, TakesRowsOfOneValueOrOfItAndItsOpposite) {
  for (size_t k = 0; k < source.columns(); ++k) {
    source.row(0)[k] = 0.3F;
    source.row(1)[k] = -0.3F;
    source.row(2)[k] = k % 2 == 0 ? 0.3F : -0.3F;
  }
  expect_within_bounds();
}

TEST_P(Quantized, ZerosAndDenormalsBecomeZero) {
  std::ranges::fill(source.row(0), 0);
  std::ranges::fill(source.row(1), 1e-40F);
  std::ranges::fill(source.row(2).first(kRotatedRun), 0);
  std::vector<float> result = quantized().read_all();
  result.resize(2 * source.columns() + kRotatedRun);
  EXPECT_THAT(result, ::testing::Each(0));
}

TEST_P(Quantized, CodesAndScalesFitTheirTypes) {
  const Weight weight = quantized();
  const QuantizedRows rows = weight.read_codes(consecutive_rows(0, source.rows()));
  EXPECT_LT(std::ranges::max(rows.codes), 1U << bits_of(rule.code));
  for (const int byte : rows.sub_scales) {
    ASSERT_GE(byte - kSubScaleZero, kLeastRotatedSubScale);
    ASSERT_LE(byte - kSubScaleZero, kLargestRotatedSubScale);
  }
  for (const float scale : rows.scales.values()) {
    ASSERT_EQ(round_to(weight.quantization()->scale_type, scale), scale);
  }
}

// The backend packs whole panels, and the self-check reads a sample.
TEST_P(Quantized, RowsAreTheSameInAnySelection) {
  const Matrix whole = quantized().read_rows(0, source.rows());
  for (size_t stride = 1; stride < source.rows(); ++stride) {
    std::vector<size_t> rows;
    for (size_t row = stride; row < source.rows(); row += stride) rows.push_back(row);
    const Matrix some = quantized().read_rows(rows);
    for (size_t i = 0; i < rows.size(); ++i) {
      ASSERT_EQ(test::bits_of(some.row(i)), test::bits_of(whole.row(rows[i])));
    }
  }
}

TEST_P(Quantized, RefusesAWeightThatIsNotFiniteByName) {
  for (const float bad : {kNan, -kNan, kInf, -kInf}) {
    source.values().back() = bad;
    EXPECT_EQ(error_of([&] { quantized().read_all(); }), "tensor up_proj is not finite");
  }
}

TEST(Quantize, TheLargestWeightOfATensorBecomesTheTop) {
  const Rule rule{Code::kE4m3, Granularity::kTensor, 240};
  const QuantizedRows rows =
      quantize(weight_of("w", bell_shaped(9, 40)), rule).read_codes(consecutive_rows(0, 9));
  std::vector<float> values;
  for (const uint8_t code : rows.codes) values.push_back(value_of(DType::kE4m3, code));
  EXPECT_EQ(largest_of(values), 240);
  EXPECT_EQ(std::ranges::min(rows.scales.values()), std::ranges::max(rows.scales.values()));
}

TEST(Quantize, BalanceGivesASmallColumnAsFineAStepAsTheOthers) {
  constexpr size_t kSmall = 5;
  Matrix source = bell_shaped(300, 2 * kGroup + 3);
  for (size_t row = 0; row < source.rows(); ++row) {
    source.row(row)[kSmall] /= 12;
    source.row(row)[kSmall + 1] = 0;
  }
  std::ranges::fill(source.row(0), 0.0F);
  const Weight weight = weight_of("w", source);
  const auto relative_error = [&](const ColumnFactors& balance, size_t column) {
    const Matrix result = quantize(weight, {Code::kUint4, Granularity::kRotated}, balance)
                              .read_rows(0, source.rows());
    double error = 0;
    double size = 0;
    for (size_t row = 0; row < source.rows(); ++row) {
      EXPECT_LT(std::abs(result.row(row)[kSmall + 1]), balance ? 0.001 : 0.016);
      error += std::pow(result.row(row)[column] - source.row(row)[column], 2);
      size += std::pow(source.row(row)[column], 2);
    }
    return std::sqrt(error / size);
  };
  EXPECT_GT(relative_error(nullptr, kSmall), 0.5);
  EXPECT_LT(relative_error(balance_columns({weight}), kSmall), 0.12);
  EXPECT_LT(relative_error(balance_columns({weight}), 0), 0.12);
}

TEST(Quantize, BalanceMovesTheRootOfALargeGainToTheWeights) {
  const Weight weight = weight_of("w", bell_shaped(8, 20));
  std::vector<float> gains(20, 0.25F);
  gains[3] = -15.25F;  // The mean size is then 1.
  std::vector<float> expected = balance_columns({weight})->get();
  const ColumnFactors unmoved = balance_columns({weight}, [] { return std::vector<float>(20); });
  EXPECT_EQ(unmoved->get(), expected);
  expected[3] /= std::sqrt(15.25F);
  EXPECT_THAT(balance_columns({weight}, [&] { return gains; })->get(),
              ::testing::Pointwise(::testing::FloatEq(), expected));
}

// The plain rule gives each group a float16 scale that maps its extreme to the lowest code.
// The rotation makes any tails normal, so it gains nothing on lighter ones. Bytes have an eighth as
// many scales, and win only where weights have outliers.
TEST(Quantize, SuperBlocksErrLessThanByThePlainRule) {
  Matrix source = bell_shaped(64, 16 * kGroup, 60);
  const std::span<float> values = source.values();
  for (const Code code : {Code::kUint4, Code::kUint8}) {
    for (size_t i = 0; code == Code::kUint8 && i < values.size(); i += 101) values[i] *= 10;
    const auto ours = quantize(weight_of("w", source), {code, Granularity::kRotated}).read_all();
    const float middle = middle_of(code);
    double our_error = 0;
    double plain_error = 0;
    for (size_t i = 0; i < values.size(); ++i) {
      const auto [low, high] = std::ranges::minmax(group_around(values, i));
      const float scale = round_to(DType::kF16, (high > -low ? high : low) / -middle);
      const float plain = std::clamp(std::rint(values[i] / scale), -middle, middle - 1) * scale;
      our_error += std::pow(ours[i] - values[i], 2);
      plain_error += std::pow(plain - values[i], 2);
    }
    EXPECT_LT(our_error, plain_error) << bits_of(code) << " bits";
  }
}

}  // namespace
}  // namespace isoline::checkpoint
