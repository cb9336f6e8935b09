#include "verify/logit_matching.h"

#include <fmt/format.h>

#include <cmath>

#include "base/json.h"

namespace isoline::verify {
namespace {

struct Largest {
  double value = -1;
  LogitMatch::Place place{};

  std::string describe() const {
    return fmt::format("{} at index (batch {} token {})", value, place.row, place.step);
  }
};

template <typename Measure>
Largest largest_of(const LogitMatch& match, const Measure& measure) {
  Largest largest;
  for (size_t row = 0; row < match.comparisons.size(); ++row) {
    for (size_t step = 0; step < match.comparisons[row].size(); ++step) {
      const double value = measure(match.comparisons[row][step]);
      if (value > largest.value) largest = {value, {row, step}};
    }
  }
  return largest;
}

template <typename Measure>
double mean_of(const LogitMatch& match, const Measure& measure) {
  double total = 0;
  for (const std::vector<LogitComparison>& row : match.comparisons) {
    for (const LogitComparison& comparison : row) total += measure(comparison);
  }
  return total / static_cast<double>(match.comparisons.size() * match.comparisons[0].size());
}

void log_pass(LogitMatch& match, size_t start, size_t end, size_t steps) {
  match.log.push_back(
      end == steps ? fmt::format("No divergence. Validating the remaining {} tokens in each batch.",
                                 end - start)
                   : fmt::format("Divergence at index {}. Validating {} tokens in each batch.", end,
                                 end - start));
  for (size_t row = 0; row < match.comparisons.size(); ++row) {
    for (size_t step = start; step < end; ++step) {
      const std::string& complaint = match.comparisons[row][step].complaint;
      if (complaint.empty()) continue;
      match.log.push_back(
          fmt::format("Test failed at batch {} token {}. {}", row, step, complaint));
    }
  }
}

}  // namespace

std::optional<LogitMatch::Place> LogitMatch::first_failure() const {
  for (size_t step = 0; step < comparisons[0].size(); ++step) {
    for (size_t row = 0; row < comparisons.size(); ++row) {
      if (!comparisons[row][step].complaint.empty()) return Place{row, step};
    }
  }
  return std::nullopt;
}

std::string LogitMatch::summary() const {
  std::string headline =
      "Summary: Max divergence difference = " +
      largest_of(*this, std::mem_fn(&LogitComparison::divergence_difference)).describe();
  Json maxima;
  Json averages = {
      {"null",
       {{"mean_abs_error", mean_of(*this, std::mem_fn(&LogitComparison::mean_absolute_error))},
        {"mean_squared_error",
         mean_of(*this, std::mem_fn(&LogitComparison::mean_squared_error))}}}};
  for (size_t k = 0; k < tolerances.by_top_k.size(); ++k) {
    const Tolerance& tolerance = tolerances.by_top_k[k];
    const Largest worst =
        largest_of(*this, [&](const LogitComparison& each) { return each.errors[k]; });
    headline += fmt::format(", Top k = {} max error = {}", tolerance.label(), worst.describe());

    const std::string key = tolerance.top_k ? tolerance.label() : "null";
    maxima[key] = {{"error", worst.value},
                   {"batch_index", worst.place.row},
                   {"token_index", worst.place.step}};
    averages[key]["max_abs_error"] =
        mean_of(*this, [&](const LogitComparison& each) { return std::abs(each.errors[k]); });
    averages[key]["max_squared_error"] = mean_of(
        *this, [&](const LogitComparison& each) { return each.errors[k] * each.errors[k]; });
  }
  return fmt::format(
      "{}\n{}\nComplete Error Summary\nEach error is relative to its token's largest expected "
      "logit.\n{}\nTest {} logit validation.",
      fmt::join(log, "\n"), headline,
      Json{{"max_top_k_errors", maxima}, {"average_over_tokens", averages}}.dump(4),
      first_failure() ? "fails" : "passes");
}

LogitMatch match_logits(backends::FixedBatch& batch, const Tokens& prompt,
                        const ExpectedOutputs& expected, const Tokens& masked,
                        const Tolerances& tolerances,
                        const std::function<void(const std::vector<Tokens>&)>& on_pass) {
  LogitMatch match{.tolerances = tolerances};
  match.comparisons.resize(batch.size());
  std::vector<Tokens> inputs(batch.size(), prompt);
  for (size_t start = 0; start < expected.steps;) {
    size_t end = expected.steps;  // One past the first step at which any row differs.
    const auto validate = [&](size_t offset, size_t row, std::span<const float> logits,
                              TokenId chosen) {
      const size_t step = start + offset;
      if (step >= end) return;
      std::vector<float> wanted = expected.logits(step, row);
      for (const TokenId token : masked) wanted[token] = -INFINITY;
      const TokenId token = expected.continuations[row][step];
      match.comparisons[row].push_back(
          compare_logits({wanted, token}, {logits, chosen}, tolerances));
      if (chosen != token) end = step + 1;
    };
    on_pass(generate_greedily(batch, inputs, expected.steps - start, masked, validate));
    log_pass(match, start, end, expected.steps);
    for (; start < end; ++start) {
      for (size_t row = 0; row < inputs.size(); ++row) {
        inputs[row].push_back(expected.continuations[row][start]);
      }
    }
  }
  return match;
}

}  // namespace isoline::verify
