#pragma once

#include "engine/requests/request_state.h"
#include "loading/input/pooler.h"

namespace isoline::engine {

// A request to a pooling model. Its one update holds an embedding that is not yet normalized, or a
// classifier's logits.
class Embedding final : public RequestState {
  using enum models::Pooling::Over;

 public:
  Embedding(Request request, const models::Pooling& pooling, const loading::Pooler& pooler)
      : RequestState({.tokens = std::move(request.prompt)}), pooler_(pooler), over_(pooling.over) {
    std::vector<TokenId>& tokens = sequence().tokens;
    while (over_ == kLast && tokens.size() > 1 && tokens.back() == pooling.padding)
      tokens.pop_back();
    if (over_ == kLast) sequence().first_output = tokens.size() - 1;
    features_ = pooler.features_of(tokens, request.second_text);
  }

  std::span<const float* const> features() const override { return features_; }

  SamplePlan plan(size_t position, bool /*is_hurried*/) const override {
    using enum backends::SampleSpec::Wanted;
    return {{.wanted = over_ != kFirst || position == 0 ? kRow : kNothing}};
  }

  std::optional<Update> advance(backends::Sample sample) override {
    if (over_ != kFirst || rows_ == 0) {
      sums_.resize(sample.row.size());
      for (size_t i = 0; i < sums_.size(); ++i) sums_[i] += sample.row[i];
      ++rows_;
    }
    if (++sequence().first_output < sequence().tokens.size()) return std::nullopt;
    for (double& sum : sums_) sum /= rows_;
    return Update{.finish = Finish{Finish::Reason::kStop},
                  .embedding = pooler_.project(std::move(sums_))};
  }

 private:
  const loading::Pooler& pooler_;
  models::Pooling::Over over_;
  std::vector<const float*> features_;
  std::vector<double> sums_;
  double rows_ = 0;
};

// As Embedding, but its update holds a vector for each token, or for each that ends a step.
class TokenEmbeddings final : public RequestState {
 public:
  TokenEmbeddings(Request request, const models::Pooling& pooling, const loading::Pooler& pooler)
      : RequestState({.tokens = std::move(request.prompt)}),
        pooler_(pooler),
        features_(pooler.features_of(sequence().tokens, request.second_text)) {
    for (const TokenId token : sequence().tokens)
      is_wanted_.push_back(token == pooling.step_token.value_or(token));
  }

  std::span<const float* const> features() const override { return features_; }

  SamplePlan plan(size_t position, bool /*is_hurried*/) const override {
    using enum backends::SampleSpec::Wanted;
    return {{.wanted = is_wanted_[position] ? kRow : kNothing}};
  }

  std::optional<Update> advance(backends::Sample sample) override {
    if (is_wanted_[sequence().first_output]) {
      const std::vector<float> own = pooler_.project({sample.row.begin(), sample.row.end()});
      vectors_.insert(vectors_.end(), own.begin(), own.end());
    }
    if (++sequence().first_output < is_wanted_.size()) return std::nullopt;
    return Update{.finish = Finish{Finish::Reason::kStop}, .embedding = std::move(vectors_)};
  }

 private:
  const loading::Pooler& pooler_;
  std::vector<const float*> features_;
  std::vector<bool> is_wanted_;
  std::vector<float> vectors_;
};

}  // namespace isoline::engine
