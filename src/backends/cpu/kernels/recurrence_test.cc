#include <gmock/gmock.h>

#include <cmath>

#include "base/flush_denormals.h"
#include "support/recurrent_calls.h"

namespace isoline::backends::cpu {
namespace {

using namespace isoline::test;

constexpr double kHalfUlp = 0x1p-24;

double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }
double decay_of(double step, double rate) { return std::pow(sigmoid(-step), rate); }

std::vector<double> exact_recurrence(const RecurrenceCall& call) {
  std::vector<double> out(call.values.size());
  for (size_t column = 0; column < call.columns; ++column) {
    std::vector<double> state(call.key_size);
    for (size_t token = 0; token < call.tokens; ++token) {
      const float* key = &call.keys[token * call.key_size];
      const size_t at = token * call.columns + column;
      double change = call.values[at];
      for (size_t i = 0; i < call.key_size; ++i) {
        state[i] *= decay_of(call.steps[token], call.rate);
        change -= key[i] * state[i];
      }
      for (size_t i = 0; i < call.key_size; ++i) {
        state[i] += key[i] * sigmoid(call.strengths[token]) * change;
        out[at] += call.queries[token * call.key_size + i] * state[i];
      }
    }
  }
  return out;
}

class RecurrentKernelTest : public ::testing::TestWithParam<const Kernels*> {
 protected:
  const Kernels& kernels = *GetParam();
  const FlushDenormals flush;
  Numbers numbers{0};
};

INSTANTIATE_TEST_SUITE_P(EverySet, RecurrentKernelTest, ::testing::ValuesIn(supported_kernels()),
                         [](const auto& each) { return each.param->name; });

TEST_P(RecurrentKernelTest, ConvolutionFollowsItsFormulaInAnyChunks) {
  const auto draw = [&](size_t count) { return numbers.ordinary(count); };
  for (size_t length = 1; length <= kMaxTaps; ++length) {
    const auto call = ConvolutionCall::random(21, 2 * kStateColumnUnit, length, draw);
    const std::vector<float> y = call.run(kernels, call.tokens);
    for (size_t i = 0; i < y.size(); ++i) {
      double sum = 0;
      double magnitude = 0;
      for (size_t back = 0; back < length && back * call.channels <= i; ++back) {
        const double term = double{call.x[i - back * call.channels]} *
                            call.taps[(length - 1 - back) * call.channels + i % call.channels];
        sum += term;
        magnitude += std::abs(term);
      }
      // A rounding for each tap, and those of SiLU.
      ASSERT_NEAR(y[i], sum * sigmoid(sum),
                  static_cast<double>(length + 15) * kHalfUlp * magnitude);
    }
    for (const size_t chunk : {1, 2, 5}) ASSERT_EQ(bits_of(call.run(kernels, chunk)), bits_of(y));
  }
}

TEST_P(RecurrentKernelTest, RecurrenceFollowsItsFormulaInAnyChunks) {
  const auto draw = [&](size_t count) { return numbers.ordinary(count, 4); };
  for (const size_t key_size : {1, 2, 7, 32}) {
    const auto call = RecurrenceCall::random(numbers, 70, key_size, 2 * kStateColumnUnit, draw);
    const std::vector<float> y = call.run(kernels, kMaxRecurrenceTokens);
    const std::vector<double> exact = exact_recurrence(call);
    // The state is of about size 1, and its errors decay with it.
    for (size_t i = 0; i < y.size(); ++i) ASSERT_NEAR(y[i], exact[i], 32 * kHalfUlp) << key_size;
    for (const size_t chunk : {1, 3, 17}) ASSERT_EQ(bits_of(call.run(kernels, chunk)), bits_of(y));
  }
}

// The first token writes a 1, and the second only lets it decay. The self-check allows 16
// roundings.
TEST_P(RecurrentKernelTest, DecayIsAccurateAndDoesNotOverflow) {
  std::vector<float> steps = numbers.ordinary(1000, 20);
  steps.insert(steps.end(), {0, 100, -100, 3e38F, -3e38F});
  RecurrenceCall call{2,        1,      kStateColumnUnit,
                      {1, 1},   {1, 0}, std::vector<float>(2 * kStateColumnUnit, 1),
                      {kInf, 0}};
  for (const float rate : {0.01F, 1.0F, 16.0F, 1e4F}) {
    for (const float step : steps) {
      call.rate = rate;
      call.steps = {0, step};
      ASSERT_NEAR(call.run(kernels, 2).back(), decay_of(step, rate), 8 * kHalfUlp)
          << step << " at " << rate;
    }
  }
}

}  // namespace
}  // namespace isoline::backends::cpu
