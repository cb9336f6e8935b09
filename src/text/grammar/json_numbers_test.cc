#include "text/grammar/json_numbers.h"

#include "support/grammars.h"

namespace isoline::grammar {
namespace {

using namespace test;

std::string from_thousandths(int value, bool trimmed) {
  std::string text = fmt::format("{}{}.{:03}", value < 0 ? "-" : "", std::abs(value) / 1000,
                                 std::abs(value) % 1000);
  while (trimmed && text.ends_with('0')) text.pop_back();
  if (text.ends_with('.')) text.pop_back();
  return text;
}

int random_thousandths(std::mt19937& random) {
  const int unit = std::array{1, 10, 100, 1000, 10'000}[random() % 5];
  return (static_cast<int>(random() % 41) - 20) * unit;
}

TEST(JsonNumbers, LimitsAndDivisorsAgreeWithExactArithmetic) {
  std::mt19937 random(1);
  for (int round = 0; round < 300; ++round) {
    const int low = random_thousandths(random);
    const int high = low + std::abs(random_thousandths(random));
    const int divisor = round % 3 == 0 ? std::array{3, 10, 250, 1500, 7000}[random() % 5] : 1;
    const bool open_low = random() % 2 == 0;
    const bool open_high = random() % 2 == 0;
    NumberRules rules{.integer = round % 4 == 0,
                      .limits = {{from_thousandths(low, true), false, open_low},
                                 {from_thousandths(high, true), true, open_high}}};
    if (divisor > 1) rules.multiples_of = {from_thousandths(divisor, true)};
    Budget budget(kCompileSteps);
    const Automaton numbers = json_numbers(rules, budget);
    for (int i = 0; i < 300; ++i) {
      const int value = std::array{low, high, 0}[i % 3] + (i < 3 ? 0 : random_thousandths(random));
      const std::string text = from_thousandths(value, random() % 2 == 0);
      const bool expected = (open_low ? value > low : value >= low) &&
                            (open_high ? value < high : value <= high) && value % divisor == 0 &&
                            (!rules.integer || text.find('.') == std::string::npos);
      ASSERT_EQ(numbers.accepts(text), expected) << text << " in round " << round;
    }
  }
}

TEST(JsonNumbers, OnlyJsonsSpellingsAreWritten) {
  expect_language(
      build([](Builder& builder) { return builder.text(json_numbers({}, builder.budget())); }),
      {"0", "-1.50", "2e10", "2.5E-3"}, {"", "-", "+1", "01", "1.", ".5", "1e", "1e999", "NaN"});
}

TEST(JsonNumbers, NoneRoundsOntoAnExclusiveLimit) {
  Budget budget(kCompileSteps);
  const Automaton numbers =
      json_numbers({.limits = {{"-100000", false, true}, {"100000", true, true}}}, budget);
  for (const std::string sign : {"", "-"}) {
    EXPECT_TRUE(numbers.accepts(sign + "99999.9999999999"));
    EXPECT_FALSE(numbers.accepts(sign + "99999.999999999999"));  // As a double, 100000.
  }
}

}  // namespace
}  // namespace isoline::grammar
