#include "verify/logit_comparison.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "base/strings.h"

namespace isoline::verify {
namespace {

struct Pair {
  double expected;
  double actual;
};

// Of the shortest text that reads back as the number, which Python writes with a decimal at least.
int decimals_of(double number) {
  int decimals = 1;
  while (decimals < 300 &&
         parse_number<double>(fmt::format("{:.{}f}", number, decimals)) != number) {
    ++decimals;
  }
  return decimals;
}

// Fits actual = slope * expected + shift by least squares, and takes the shift out.
void remove_shift(std::vector<Pair>& pairs) {
  Pair mean{};
  for (const Pair& pair : pairs) mean = {mean.expected + pair.expected, mean.actual + pair.actual};
  const auto count = static_cast<double>(pairs.size());
  mean = {mean.expected / count, mean.actual / count};
  double variance = 0;
  double covariance = 0;
  for (const Pair& pair : pairs) {
    variance += (pair.expected - mean.expected) * (pair.expected - mean.expected);
    covariance += (pair.expected - mean.expected) * (pair.actual - mean.actual);
  }
  const double shift = mean.actual - (variance > 0 ? covariance / variance : 1) * mean.expected;
  for (Pair& pair : pairs) pair.actual -= shift;
}

double largest_expected(std::span<const Pair> pairs) {
  double largest = 1e-30;
  for (const Pair& pair : pairs) largest = std::max(largest, std::abs(pair.expected));
  return largest;
}

double top_k_error(std::span<Pair> pairs, const Tolerance& tolerance) {
  if (tolerance.top_k && *tolerance.top_k < pairs.size()) {
    const auto kth = pairs.begin() + static_cast<ptrdiff_t>(*tolerance.top_k);
    std::ranges::nth_element(pairs, kth, std::greater(), &Pair::expected);
    pairs = pairs.first(*tolerance.top_k);
  }
  double worst = 0;
  for (const Pair& pair : pairs) worst = std::max(worst, std::abs(pair.actual - pair.expected));
  return (worst - tolerance.absolute) / largest_expected(pairs);
}

// Upstream's rule was made for BF16 logits, between which a near tie is an exact one. These are
// float32, so a gap that BF16 could barely have shown counts as a tie too.
bool is_tie(float a, float b) {
  constexpr int kBf16Precision = 8;
  int exponent = 0;
  std::frexp(std::max(std::abs(a), std::abs(b)), &exponent);
  return std::abs(a - b) <= 2 * std::ldexp(1.0F, exponent - kBf16Precision);
}

}  // namespace

bool Tolerance::allows(double error) const {
  const double unit = std::pow(10.0, decimals_of(relative));
  return std::nearbyint(error * unit) <= std::nearbyint(relative * unit);
}

std::vector<Tolerance> parse_tolerance_map(std::string_view text) {
  const auto refuse = [&] {
    reject("must look like {{None: (1e-5, 0.05), 5: (1e-5, 0.01)}}, not '{}'", text);
  };
  std::string rest(text);
  std::erase_if(rest, [](char c) { return kAsciiSpace.find(c) != std::string_view::npos; });
  rest = replace_all(replace_all(replace_all(rest, "[", "("), "]", ")"), ",)", ")");
  // Takes the text up to `end`, and `end` itself.
  const auto take_until = [&](std::string_view end) {
    const size_t at = rest.find(end);
    if (at == std::string::npos) refuse();
    std::string taken = rest.substr(0, at);
    rest.erase(0, at + end.size());
    return taken;
  };

  std::vector<Tolerance> tolerances;
  if (!take_until("{").empty()) refuse();
  while (rest != "}" || tolerances.empty()) {
    const std::string key = take_until(":(");
    const Tolerance tolerance{parse_number<size_t>(key),
                              parse_number<double>(take_until(",")).value_or(-1),
                              parse_number<double>(take_until(")")).value_or(-1)};
    const auto is_sound = [](double bound) { return bound >= 0 && std::isfinite(bound); };
    if ((key != "None" && tolerance.top_k.value_or(0) == 0) || !is_sound(tolerance.absolute) ||
        !is_sound(tolerance.relative) || (rest != "}" && !take_until(",").empty())) {
      refuse();
    }
    std::erase_if(tolerances,
                  [&](const Tolerance& earlier) { return earlier.top_k == tolerance.top_k; });
    tolerances.push_back(tolerance);
  }
  return tolerances;
}

LogitComparison compare_logits(LogitRow expected, LogitRow actual, const Tolerances& tolerances) {
  std::vector<Pair> pairs;
  for (size_t i = 0; i < expected.logits.size(); ++i) {
    if (expected.logits[i] != -INFINITY) pairs.push_back({expected.logits[i], actual.logits[i]});
  }
  if (pairs.empty()) fail("every expected logit of a step is masked");
  remove_shift(pairs);

  LogitComparison result;
  const double scale = largest_expected(pairs);
  for (const Pair& pair : pairs) {
    const double error = std::abs(pair.actual - pair.expected) / scale;
    result.mean_absolute_error += error / static_cast<double>(pairs.size());
    result.mean_squared_error += error * error / static_cast<double>(pairs.size());
  }
  std::vector<std::string> complaints;
  for (const Tolerance& tolerance : tolerances.by_top_k) {
    const double error = result.errors.emplace_back(top_k_error(pairs, tolerance));
    if (tolerance.allows(error)) continue;
    complaints.push_back(
        fmt::format("Top k = {} error {} > {}.", tolerance.label(), error, tolerance.relative));
  }
  if (actual.chosen != expected.chosen) {
    const float chosen = actual.logits[actual.chosen];
    const float wanted = actual.logits[expected.chosen];
    result.divergence_difference = std::abs(chosen - wanted);
    if (result.divergence_difference >= tolerances.divergence_difference &&
        !is_tie(chosen, wanted)) {
      complaints.push_back(fmt::format("Divergence difference {} > {}.",
                                       result.divergence_difference,
                                       tolerances.divergence_difference));
    }
  }
  result.complaint = fmt::format("{}", fmt::join(complaints, " "));
  return result;
}

}  // namespace isoline::verify
