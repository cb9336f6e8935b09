#include "verify/logit_comparison.h"

#include <gmock/gmock.h>

#include <cmath>

#include "support/errors.h"

namespace isoline::verify {
namespace {

using testing::HasSubstr;

TEST(Tolerance, RoundsTheErrorToItsOwnDecimals) {
  struct Case {
    double relative, passes, fails;
  };
  for (const auto [relative, passes, fails] :
       {Case{0.05, 0.0549, 0.0551}, Case{0.01, 0.0149, 0.0151}, Case{0.015, 0.01549, 0.01551},
        Case{0.1, 0.149, 0.151}, Case{1e-5, 1.49e-5, 1.51e-5}, Case{1, 1.049, 1.051}}) {
    const Tolerance tolerance{.relative = relative};
    EXPECT_TRUE(tolerance.allows(passes)) << relative;
    EXPECT_FALSE(tolerance.allows(fails)) << relative;
  }
}

// What is said when token 0 is chosen and token 1 was expected, on logits that agree.
std::string complaint_about(float chosen, float expected, double tolerance = 0.001) {
  const std::vector<float> logits{chosen, expected, -100};
  return compare_logits({logits, 1}, {logits, 0}, {.divergence_difference = tolerance}).complaint;
}

TEST(DifferingToken, IsATieWithinTwoStepsOfBf16) {
  for (const float power : {0.25F, 1.0F, 16.0F, -16.0F}) {
    const float step = std::abs(power) / 128;  // BF16 keeps seven bits after the leading one.
    const float logit = 1.5F * power;
    EXPECT_EQ(complaint_about(logit, logit - 2 * step), "");
    EXPECT_THAT(complaint_about(logit, logit - 2.01F * step), HasSubstr("Divergence difference"));
  }
}

TEST(DifferingToken, PassesBelowTheToleranceGiven) {
  EXPECT_EQ(complaint_about(2, 1.5, 0.51), "");
  EXPECT_EQ(complaint_about(2, 1.5, 0.25), "Divergence difference 0.5 > 0.25.");
}

TEST(CompareLogits, ForgivesAShiftAndWhatIsMaskedButNotAScale) {
  const std::vector<float> expected{4, -2, 1, -INFINITY};
  const auto complaint = [&](const std::vector<float>& actual) {
    return compare_logits({expected, 0}, {actual, 0}, {.by_top_k = {{2, 0, 0.01}}}).complaint;
  };
  EXPECT_EQ(complaint({104, 98, 101, 7}), "");
  EXPECT_EQ(complaint({6, -3, 1.5, 7}), "Top k = 2 error 0.5 > 0.01.");
}

TEST(ToleranceMap, ReadsPythonLiterals) {
  const auto read = [](std::string_view text) {
    std::string result;
    for (const Tolerance& each : parse_tolerance_map(text)) {
      result += fmt::format("{} {} {};", each.label(), each.absolute, each.relative);
    }
    return result;
  };
  EXPECT_EQ(read("{None: (1e-5, 0.05), 5: (0, .01)}"), "None 1e-05 0.05;5 0 0.01;");
  EXPECT_EQ(read(" {\n5 : [1, 2,],\n}"), "5 1 2;");
  EXPECT_EQ(read("{5: (1, 2), 5: (3, 4)}"), "5 3 4;");
}

TEST(ToleranceMap, RefusesAnythingElse) {
  for (const char* text :
       {"", "{}", "{", "5: (1, 2)", "{5: (1, 2)", "{5: (1, 2)} x", "{5: 1}", "{5: (1)}",
        "{5: (1, 2, 3)}", "{0: (1, 2)}", "{-5: (1, 2)}", "{'5': (1, 2)}", "{5: (-1, 2)}",
        "{5: (1, nan)}", "{5: (1, inf)}", "{5: (1, 2) 6: (1, 2)}"}) {
    EXPECT_THAT(test::error_of<InputError>([&] { parse_tolerance_map(text); }),
                HasSubstr("must look like"))
        << text;
  }
}

}  // namespace
}  // namespace isoline::verify
