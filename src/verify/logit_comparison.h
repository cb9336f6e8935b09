#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/token.h"

// NxD Inference's rule for whether two rows of logits agree.
namespace isoline::verify {

struct Tolerance {
  std::optional<size_t> top_k;  // Over the k largest expected logits; none for all.
  double absolute;
  double relative;

  std::string label() const { return top_k ? std::to_string(*top_k) : "None"; }
  // An error passes if it is within `relative` once rounded to as many decimals as that has.
  bool allows(double error) const;
};

struct Tolerances {
  std::vector<Tolerance> by_top_k{
      {std::nullopt, 1e-5, 0.05}, {1000, 1e-5, 0.03}, {50, 1e-5, 0.02}, {5, 1e-5, 0.01}};
  double divergence_difference = 0.001;
};

// Reads a Python literal such as {None: (1e-5, 0.05), 5: (1e-5, 0.01)}. Throws an InputError.
std::vector<Tolerance> parse_tolerance_map(std::string_view text);

struct LogitComparison {
  std::vector<double> errors;  // For each of Tolerances::by_top_k.
  double mean_absolute_error = 0;
  double mean_squared_error = 0;
  double divergence_difference = 0;
  std::string complaint;  // Empty if the row passes.
};

struct LogitRow {
  std::span<const float> logits;
  TokenId chosen;
};

// Tokens whose expected logit is minus infinity are left out.
LogitComparison compare_logits(LogitRow expected, LogitRow actual, const Tolerances& tolerances);

}  // namespace isoline::verify
