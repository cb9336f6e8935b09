#pragma once

#include "engine/requests/request_state.h"
#include "models/pooling.h"

namespace isoline::engine {

// A request to a model without a head. Its one update holds the pooled outputs, not yet normalized.
class Embedding final : public RequestState {
 public:
  Embedding(std::vector<TokenId> prompt, models::Pooling::Over over)
      : RequestState({.tokens = std::move(prompt)}) {
    if (over == models::Pooling::Over::kLast)
      sequence().first_output = sequence().tokens.size() - 1;
  }

  SamplePlan plan(size_t /*position*/, bool /*is_hurried*/) const override {
    return {{.wanted = backends::SampleSpec::Wanted::kRow}};
  }

  std::optional<Update> advance(backends::Sample sample) override {
    sums_.resize(sample.row.size());
    for (size_t i = 0; i < sums_.size(); ++i) sums_[i] += sample.row[i];
    ++rows_;
    if (++sequence().first_output < sequence().tokens.size()) return std::nullopt;
    Update update{.finish = Finish{Finish::Reason::kStop}};
    for (const double sum : sums_) update.embedding.push_back(static_cast<float>(sum / rows_));
    return update;
  }

 private:
  std::vector<double> sums_;
  double rows_ = 0;
};

}  // namespace isoline::engine
