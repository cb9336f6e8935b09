#include "text/grammar/json_numbers.h"

#include <algorithm>
#include <array>
#include <cfloat>
#include <cmath>
#include <tuple>

#include "base/strings.h"
#include "text/grammar/regex.h"

namespace isoline::grammar {
namespace {

constexpr std::string_view kAlphabet = "-.0123456789";
constexpr size_t kFractionDigits = 12;
constexpr uint32_t kMaxDivisor = 100'000;

struct Decimal {
  explicit Decimal(std::string_view text) : negative(text.starts_with('-')) {
    text.remove_prefix(negative ? 1 : 0);
    whole = text.substr(0, text.find('.'));
    fraction = text.substr(std::min(text.size(), whole.size() + 1));
    fraction = fraction.substr(0, fraction.find_last_not_of('0') + 1);
  }

  bool is_zero() const { return whole == "0" && fraction.empty(); }

  bool negative;
  std::string whole;
  std::string fraction;
};

int order_of(auto a, auto b) { return a < b ? -1 : (a > b ? 1 : 0); }

// How much of a number has been read, and how its magnitude compares with a limit's so far.
struct Comparison {
  bool negative = false;
  bool in_fraction = false;
  size_t digits = 0;  // Of the part being read, up to one more than the limit has.
  int order = 0;

  auto operator<=>(const Comparison&) const = default;

  Comparison after(char c, const Decimal& limit) const {
    if (c == '-') return {.negative = true};
    if (c == '.') return {negative, true, 0, whole_order(limit)};
    const std::string& part = in_fraction ? limit.fraction : limit.whole;
    const int next = order != 0 ? order : order_of(c, digits < part.size() ? part[digits] : '0');
    return {negative, in_fraction, std::min(digits + 1, part.size() + 1), next};
  }

  int whole_order(const Decimal& limit) const {
    return digits != limit.whole.size() ? order_of(digits, limit.whole.size()) : order;
  }

  int signed_order(const Decimal& limit) const {
    const int sign = negative ? -1 : 1;
    if (negative != limit.negative && !limit.is_zero()) return sign;
    const int so_far = in_fraction ? order : whole_order(limit);
    const bool limit_goes_on = (in_fraction ? digits : 0) < limit.fraction.size();
    return sign * (so_far == 0 && limit_goes_on ? -1 : so_far);
  }
};

Automaton within(const NumberRules::Limit& limit, Budget& budget) {
  const Decimal value(limit.value);
  return explore(Comparison{}, budget, [&](const Comparison& read, const auto& add_edge) {
    for (const char c : kAlphabet) add_edge(c, c, read.after(c, value));
    const int order = read.signed_order(value);
    return order == 0 ? !limit.is_exclusive : (order < 0) == limit.is_upper;
  });
}

// A number with more digits than a double holds may be rounded onto an exclusive limit when it is
// parsed. The next double inside the limit is safe from that.
NumberRules::Limit safe_from_rounding(const NumberRules::Limit& limit, size_t fraction_digits) {
  const Decimal value(limit.value);
  if (!limit.is_exclusive || value.is_zero() || value.whole.size() + fraction_digits <= DBL_DIG)
    return limit;
  const double inside = std::nextafter(parse_number<double>(limit.value).value_or(0),
                                       limit.is_upper ? -DBL_MAX : DBL_MAX);
  return {as_decimal(inside), limit.is_upper, false};
}

// What has been read of a number, by the remainder of all but the zeros that it ends in.
struct Remainder {
  uint32_t value = 0;
  size_t zeros = 0;
  bool in_fraction = false;
  size_t decimals = 0;

  auto operator<=>(const Remainder&) const = default;
};

// Scaled by a power of ten, the divisor is whole. Its own final zeros are counted rather than
// divided by, so 86400 takes few more states than 864.
Automaton multiples_of(const std::string& text, Budget& budget) {
  const Decimal value(text);
  const std::string digits = value.whole + value.fraction;
  const std::string stem = digits.substr(0, digits.find_last_not_of('0') + 1);
  const size_t zeros = digits.size() - stem.size();
  const uint32_t divisor = parse_number<uint32_t>(stem).value_or(0);
  if (value.negative || divisor == 0 || divisor > kMaxDivisor) {
    reject("needs a multipleOf above 0 whose significant digits come to at most {}", kMaxDivisor);
  }
  const auto after = [&](Remainder read, uint32_t digit) {
    read.decimals += read.in_fraction ? 1 : 0;
    if (digit == 0 && read.zeros < zeros) {
      ++read.zeros;
      return read;
    }
    for (; digit != 0 && read.zeros > 0; --read.zeros) read.value = read.value * 10 % divisor;
    read.value = (read.value * 10 + digit) % divisor;
    return read;
  };
  const size_t scale = value.fraction.size();
  const Remainder start{.zeros = zeros};
  return explore(start, budget, [&](Remainder read, const auto& add_edge) {
    if (read == start) add_edge('-', '-', read);
    if (!read.in_fraction) add_edge('.', '.', Remainder{read.value, read.zeros, true});
    if (read.in_fraction && read.decimals == scale) {
      add_edge('0', '0', read);
    } else {
      for (uint32_t digit = 0; digit <= 9; ++digit)
        add_edge('0' + digit, '0' + digit, after(read, digit));
    }
    for (size_t i = read.decimals; i < scale; ++i) read = after(read, 0);
    return read.value == 0 && read.zeros == zeros;
  });
}

}  // namespace

std::string as_decimal(double number) {
  std::array<char, 400> digits{};  // Enough for any double.
  return {digits.data(),
          std::to_chars(digits.begin(), digits.end(), number, std::chars_format::fixed).ptr};
}

Automaton json_numbers(const NumberRules& rules, Budget& budget) {
  size_t digits = kFractionDigits;
  std::string pattern = R"(-?(0|[1-9]\d*))";
  if (!rules.integer && rules.limits.empty() && rules.multiples_of.empty()) {
    pattern += R"((\.\d+)?([eE][+-]?\d\d?)?)";
  } else if (!rules.integer) {
    for (const NumberRules::Limit& limit : rules.limits) {
      digits = std::max(digits, Decimal(limit.value).fraction.size() + 1);
    }
    pattern += fmt::format(R"((\.\d{{1,{}}})?)", digits);
  }
  Automaton result = compile_regex(pattern, Match::kWhole, budget);
  for (const NumberRules::Limit& limit : rules.limits) {
    result = intersect(
        result, within(rules.integer ? limit : safe_from_rounding(limit, digits), budget), budget);
  }
  for (const std::string& divisor : rules.multiples_of) {
    result = intersect(result, multiples_of(divisor, budget), budget);
  }
  return result;
}

}  // namespace isoline::grammar
