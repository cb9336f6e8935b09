#pragma once

#include <optional>
#include <string>
#include <vector>

#include "verify/expected_outputs.h"
#include "verify/logit_comparison.h"

namespace isoline::verify {

struct LogitMatch {
  Tolerances tolerances;
  std::vector<std::vector<LogitComparison>> comparisons;  // By row, then by step.
  std::vector<std::string> log;                           // NxD Inference's lines, pass by pass.

  struct Place {
    size_t row;
    size_t step;
  };
  std::optional<Place> first_failure() const;

  // The log, the error summary and the verdict, as NxD Inference prints them.
  std::string summary() const;
};

// NxD Inference's logit matching. Generates greedily with `masked` left out, and validates up to
// the first token that differs; then prefills again with the expected tokens so far, and goes on.
// `on_pass` is given what each pass generated.
LogitMatch match_logits(backends::FixedBatch& batch, const Tokens& prompt,
                        const ExpectedOutputs& expected, const Tokens& masked,
                        const Tolerances& tolerances,
                        const std::function<void(const std::vector<Tokens>&)>& on_pass);

}  // namespace isoline::verify
