#include "backends/sampling/sampler.h"

#include <algorithm>
#include <bit>
#include <limits>
#include <numeric>
#include <ranges>
#include <utility>

#include "base/flush_denormals.h"
#include "base/portable_math.h"

namespace isoline::backends {
namespace {

constexpr size_t kPart = 512;
constexpr float kExcluded = -std::numeric_limits<float>::infinity();

// Sums of these are exact, so they do not depend on the order in which a sort leaves the weights.
uint64_t mass_of(float weight) { return static_cast<int64_t>(weight * 0x1p38F); }

uint64_t mass_of(std::span<const float> weights) {
  uint64_t mass = 0;
  for (const float weight : weights) mass += mass_of(weight);
  return mass;
}

// The smallest weight in the least set of largest weights that has `wanted` mass. Linear time.
float nucleus_edge(std::span<float> weights, uint64_t wanted) {
  while (weights.size() > 1) {
    const size_t half = weights.size() / 2;
    std::ranges::nth_element(weights, weights.begin() + static_cast<ptrdiff_t>(half),
                             std::greater());
    const uint64_t upper = mass_of(weights.first(half));
    if (upper >= wanted) {
      weights = weights.first(half);
    } else {
      wanted -= upper;
      weights = weights.subspan(half);
    }
  }
  return weights.front();
}

void exclude_all_but(std::span<const uint64_t> allowed, std::span<float> logits) {
  for (size_t word = 0; word < allowed.size() && 64 * word < logits.size(); ++word) {
    const std::span<float> run =
        logits.subspan(64 * word, std::min<size_t>(64, logits.size() - 64 * word));
    if (allowed[word] == 0) {
      std::ranges::fill(run, kExcluded);
      continue;
    }
    for (uint64_t rest = ~allowed[word]; std::cmp_less(std::countr_zero(rest), run.size());
         rest &= rest - 1) {
      run[std::countr_zero(rest)] = kExcluded;
    }
  }
}

// Repetition counts the prompt too; presence and frequency count the output alone.
float edited(float logit, const LogitEdit& edit, const SampleSpec& spec) {
  constexpr float kLimit = std::numeric_limits<float>::max() / 4;
  logit += edit.bias;
  if (edit.count == LogitEdit::kUnseen) return logit;
  const float repetition = spec.repetition_penalty;
  logit = std::clamp(logit > 0 ? logit / repetition : logit * repetition, -kLimit, kLimit);
  if (edit.count == 0) return logit;
  return logit - spec.frequency_penalty * static_cast<float>(edit.count) - spec.presence_penalty;
}

}  // namespace

Sample Sampler::sample(std::span<const float> logits, const SampleSpec& spec) {
  const FlushDenormals flush;
  if (!kernels_->all_finite(logits.data(), logits.size())) return {.is_finite = false};
  if (spec.wanted == SampleSpec::Wanted::kNothing) return {};
  if (spec.wanted == SampleSpec::Wanted::kRow) return {.row{logits.begin(), logits.end()}};
  const TokenId token = spec.given != kNoToken ? spec.given : choose(logits, spec);
  if (token == kNoToken || !spec.logprobs) return {.token = token};
  if (spec.processed) logits = processed(logits, spec);
  return {.token = token, .logprobs = score(logits, token, *spec.logprobs, spec.as_logits)};
}

TokenId Sampler::choose(std::span<const float> logits, const SampleSpec& spec) {
  logits = adjust(logits, spec);
  if (spec.is_greedy()) return first_largest(logits);
  const float max = kernels_->maximum(logits.data(), logits.size());
  if (max == kExcluded) return kNoToken;
  const double total = exponentiate(logits, max, static_cast<float>(1 / spec.temperature));
  return draw(cutoff(logits, spec, total), spec.uniform);
}

std::span<const float> Sampler::processed(std::span<const float> logits, const SampleSpec& spec) {
  logits = adjust(logits, spec);
  if (spec.temperature < kGreedyBelow) return logits;
  const auto scale = static_cast<float>(1 / spec.temperature);
  const float max = kernels_->maximum(logits.data(), logits.size());
  const float least = cutoff(logits, spec, exponentiate(logits, max, scale));
  adjusted_.resize(logits.size());
  for (size_t i = 0; i < logits.size(); ++i) {
    adjusted_[i] = weights_[i] >= least ? logits[i] * scale : kExcluded;
  }
  return adjusted_;
}

std::span<const float> Sampler::adjust(std::span<const float> logits, const SampleSpec& spec) {
  if (spec.edits.empty() && spec.allowed.empty()) return logits;
  adjusted_.assign(logits.begin(), logits.end());
  for (const LogitEdit& edit : spec.edits) {
    adjusted_[edit.token] = edited(logits[edit.token], edit, spec);
  }
  exclude_all_but(spec.allowed, adjusted_);
  return adjusted_;
}

// Only the part that holds it is searched a float at a time.
TokenId Sampler::first_largest(std::span<const float> logits) const {
  float max = kExcluded;
  size_t start = 0;
  for (size_t i = 0; i < logits.size(); i += kPart) {
    const float own = kernels_->maximum(&logits[i], std::min(kPart, logits.size() - i));
    if (own <= max) continue;
    max = own;
    start = i;
  }
  if (max == kExcluded) return kNoToken;
  return static_cast<TokenId>(std::ranges::find(logits.subspan(start), max) - logits.begin());
}

// Fills weights_ and returns their sum, taken in parts so that a long tail is not rounded away.
double Sampler::exponentiate(std::span<const float> logits, float max, float scale) {
  weights_.resize(logits.size());
  double total = 0;
  for (size_t i = 0; i < logits.size(); i += kPart) {
    total +=
        kernels_->exponentiate(&logits[i], std::min(kPart, logits.size() - i), max, scale,
                               {reinterpret_cast<std::byte*>(&weights_[i]), cpu::Encoding::kF32});
  }
  return total;
}

// The smallest weight that survives min-p, then top-k, then top-p. Tokens that tie survive
// together.
float Sampler::cutoff(std::span<const float> logits, const SampleSpec& spec, double total) {
  auto cutoff = static_cast<float>(spec.min_p);
  if (spec.top_k > 0 && std::cmp_less(spec.top_k, weights_.size())) {
    candidates_.resize(spec.top_k);
    // By the logits, since at a high temperature different ones can have the same weight.
    std::ranges::partial_sort_copy(logits, candidates_, std::greater());
    const float least = candidates_.back();
    for (size_t i = 0; i < logits.size(); ++i) weights_[i] = logits[i] < least ? 0 : weights_[i];
    cutoff = std::max(cutoff, std::numeric_limits<float>::min());
  }
  if (spec.top_p == 1) return cutoff;

  // Weights below this cannot reach the nucleus of the whole vocabulary even all together.
  const double negligible =
      cutoff > 0 ? 0 : (1 - spec.top_p) * total / static_cast<double>(2 * weights_.size());
  candidates_.clear();
  uint64_t mass = 0;
  for (const float weight : weights_) {
    if (weight < cutoff) continue;
    mass += mass_of(weight);
    if (weight >= negligible) candidates_.push_back(weight);
  }
  return nucleus_edge(candidates_, static_cast<uint64_t>(spec.top_p * static_cast<double>(mass)));
}

TokenId Sampler::draw(float cutoff, double uniform) const {
  const auto mass = [&](float weight) { return weight >= cutoff ? mass_of(weight) : 0; };
  uint64_t total = 0;
  for (const float weight : weights_) total += mass(weight);
  const uint64_t target =
      std::min(total - 1, static_cast<uint64_t>(uniform * static_cast<double>(total)));
  TokenId token = 0;
  for (uint64_t passed = mass(weights_[0]); passed <= target;) passed += mass(weights_[++token]);
  return token;
}

Logprobs Sampler::score(std::span<const float> logits, TokenId token, int64_t top, bool as_logits) {
  const float max = kernels_->maximum(logits.data(), logits.size());
  const double log_total = portable::log(exponentiate(logits, max, 1));
  const auto logprob = [&](TokenId id) {
    if (as_logits) return logits[id];
    return static_cast<float>(static_cast<double>(logits[id]) - max - log_total);
  };
  const auto likelier = [&](TokenId a, TokenId b) {
    return logits[a] > logits[b] || (logits[a] == logits[b] && a < b);
  };
  const auto all = std::views::iota(TokenId{0}, static_cast<TokenId>(logits.size()));

  const size_t ahead = std::ranges::count_if(all, [&](TokenId id) { return likelier(id, token); });
  Logprobs result{.chosen{token, logprob(token), ahead + 1}};
  std::vector<TokenId> best(top < 0 ? logits.size() : std::min<size_t>(top, logits.size()));
  std::ranges::partial_sort_copy(all, best, likelier);
  for (const TokenId id : best) result.top.push_back({id, logprob(id), result.top.size() + 1});
  return result;
}

}  // namespace isoline::backends
