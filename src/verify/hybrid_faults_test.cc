// Faults in experts and recurrences, planted as in planted_faults_test.cc.
#include <gmock/gmock.h>

#include "support/cpu_capacity.h"
#include "support/editable_model.h"
#include "support/errors.h"
#include "verify/self_check.h"

namespace isoline::verify {
namespace {

namespace cpu = backends::cpu;
using testing::HasSubstr;

const std::vector<TokenId> kHybridPrompt{5, 17, 203, 88, 5, 140, 61, 9, 177, 33};

const cpu::Kernels& real() { return cpu::select_kernels(); }

class HybridFault : public testing::TestWithParam<DType> {
 protected:
  HybridFault() {
    // Slow decay, so that the state matters.
    model_.edit("A_log", [](Matrix& rates) { std::ranges::fill(rates.values(), -3); });
  }

  std::unique_ptr<backends::Backend> load() {
    return cpu::make_backend(model_.graph(), options_, pool_);
  }

  std::string verdict(backends::Backend& backend, Depth depth) {
    return test::error_of(
        [&] { self_check(backend, options_.capacity, kHybridPrompt, depth, pool_); });
  }

  void expect_caught(backends::Backend& backend, const std::string& place,
                     const std::string& detail = "in prefill") {
    for (const Depth depth : {Depth::kQuick, Depth::kFull}) {
      EXPECT_THAT(verdict(backend, depth),
                  testing::AllOf(HasSubstr("failed at model.layers." + place), HasSubstr(detail)));
    }
  }

  // The backend packs the weights with this suffix as `mistake` leaves them. Doing it twice must
  // undo it, so that the reference reads the true ones.
  std::unique_ptr<backends::Backend> mispack(std::string_view suffix,
                                             const test::EditableModel::Edit& mistake) {
    model_.edit(suffix, mistake);
    auto backend = load();
    model_.edit(suffix, mistake);
    return backend;
  }

  ThreadPool pool_{1};
  test::EditableModel model_{test::hybrid_config(), GetParam()};
  cpu::Kernels kernels_ = real();
  cpu::Options options_ = test::sized_for(model_.graph(), {GetParam(), {}, kernels_}, 64, 64);
};

TEST_P(HybridFault, NoneIsFoundWhereThereIsNone) {
  for (const Depth depth : {Depth::kQuick, Depth::kFull})
    EXPECT_EQ(verdict(*load(), depth), "(no error)");
}

TEST_P(HybridFault, RouterSoftmaxOffByOnePartInTenThousand) {
  kernels_.exponentiate = [](const float* x, size_t count, float max, float scale,
                             cpu::Destination out) {
    return real().exponentiate(x, count, max, scale * 1.0001F, out);
  };
  expect_caught(*load(), "0.mlp.route (route;");
}

TEST_P(HybridFault, SharesOffByOnePartInAThousand) {
  kernels_.add = [](const float* a, const float* b, float scale, size_t count,
                    cpu::Destination out) { real().add(a, b, scale * 1.001F, count, out); };
  expect_caught(*load(), "0.mlp.experts.down_proj (combine + add;");
}

// A sample sees only some experts, and only some of their channels.
TEST_P(HybridFault, OneWrongSignInOneExpert) {
  const auto flip = [](Matrix& weight) { weight.row(30)[34] *= -1; };
  EXPECT_THAT(verdict(*mispack("layers.1.mlp.experts.3.up_proj.weight", flip), Depth::kFull),
              HasSubstr("at model.layers.1.mlp.experts.gate_up_proj (dispatch + swiglu;"));
  EXPECT_THAT(verdict(*mispack("layers.2.mlp.experts.3.down_proj.weight", flip), Depth::kFull),
              testing::ContainsRegex("at model.layers.2.mlp.experts.down_proj .*channel 30:"));
}

TEST_P(HybridFault, OneChannelsTapsReversed) {
  const auto reverse = [](Matrix& taps) { std::ranges::reverse(taps.row(70)); };
  expect_caught(*mispack("layers.2.linear_attn.conv1d.weight", reverse),
                "2.linear_attn.conv1d (convolution;", "channel 70:");
}

TEST_P(HybridFault, ConvolutionForgetsBetweenSteps) {
  kernels_.convolve = [](const cpu::CausalConvolution& convolution) {
    std::fill_n(convolution.history, convolution.channels, 0);
    real().convolve(convolution);
  };
  expect_caught(*load(), "0.linear_attn.conv1d (convolution;", "in decode");
}

TEST_P(HybridFault, DecayRateOffByOnePartInAHundred) {
  kernels_.recur = [](const cpu::Recurrence& recurrence) {
    cpu::Recurrence faster = recurrence;
    faster.rate *= 1.01F;
    real().recur(faster);
  };
  expect_caught(*load(), "0.linear_attn (slice + gated_delta;");
}

TEST_P(HybridFault, StateKeptInBfloat16BetweenSteps) {
  kernels_.recur = [](const cpu::Recurrence& recurrence) {
    real().recur(recurrence);
    for (float& element : std::span(recurrence.state, recurrence.key_size * recurrence.columns)) {
      element = round_to(DType::kBf16, element);
    }
  };
  expect_caught(*load(), "0.linear_attn (slice + gated_delta;", "in decode");
}

INSTANTIATE_TEST_SUITE_P(, HybridFault, testing::Values(DType::kF32, DType::kBf16),
                         [](const auto& each) { return std::string(name_of(each.param)); });

}  // namespace
}  // namespace isoline::verify
