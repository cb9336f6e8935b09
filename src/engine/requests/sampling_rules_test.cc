#include "engine/requests/sampling_rules.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <set>

#include "backends/sampling/sampler.h"
#include "support/numbers.h"
#include "support/property.h"

namespace isoline::engine {
namespace {

using namespace isoline::test;
using backends::Logprobs;
using backends::Sampler;
using ::testing::_;
using ::testing::ElementsAre;
using ::testing::FieldsAre;

struct Choice {
  std::vector<float> logits;
  loading::SamplingParams params;
  std::vector<TokenId> prompt;
  std::vector<TokenId> output;
  std::vector<TokenId> forbidden;
  std::vector<uint64_t> mask;

  backends::SampleSpec spec(uint64_t seed = 0) const {
    loading::SamplingParams seeded = params;
    seeded.seed = seed;
    SamplingRules rules(seeded, prompt, logits.size());
    for (const TokenId token : output) rules.push(token);
    return rules.next(forbidden, mask);
  }

  // How often each token is chosen over as many seeds.
  std::vector<size_t> tally(size_t seeds) const {
    Sampler sampler;
    std::vector<size_t> counts(logits.size());
    for (uint64_t seed = 0; seed < seeds; ++seed) {
      ++counts.at(sampler.choose(logits, spec(seed)));
    }
    return counts;
  }
};

double adjusted_logit(const Choice& choice, TokenId token) {
  const loading::SamplingParams& params = choice.params;
  const auto count_in = [&](const std::vector<TokenId>& tokens) {
    return static_cast<double>(std::ranges::count(tokens, token));
  };
  if (!params.allowed_token_ids.empty() && count_in(params.allowed_token_ids) == 0) return -kInf;
  if (count_in(choice.forbidden) > 0) return -kInf;
  if (!choice.mask.empty() && (choice.mask[token / 64] >> (token % 64) & 1U) == 0) return -kInf;
  double logit = choice.logits[token];
  if (params.logit_bias.contains(token)) logit += params.logit_bias.at(token);
  const double repeats = count_in(choice.output);
  if (count_in(choice.prompt) + repeats > 0) {
    logit *= logit > 0 ? 1 / params.repetition_penalty : params.repetition_penalty;
  }
  return logit - params.frequency_penalty * repeats - (repeats > 0 ? params.presence_penalty : 0);
}

// vLLM's steps in vLLM's order, on a sorted vocabulary.
std::vector<double> defined_probabilities(const Choice& choice) {
  const loading::SamplingParams& params = choice.params;
  std::vector<std::pair<double, TokenId>> sorted;
  for (TokenId token = 0; token < std::ssize(choice.logits); ++token) {
    sorted.emplace_back(adjusted_logit(choice, token), token);
  }
  std::ranges::sort(sorted, std::greater());
  const bool greedy = params.temperature < 1e-5;
  const double max = sorted.front().first;
  std::vector<double> weights;
  for (const auto& [logit, token] : sorted) {
    weights.push_back(greedy ? 1 : std::exp((logit - max) / params.temperature));
  }
  const auto total = [&] { return std::accumulate(weights.begin(), weights.end(), 0.0); };

  if (greedy) weights.resize(1);
  while (weights.back() < params.min_p) weights.pop_back();
  if (params.top_k > 0) weights.resize(std::min<size_t>(weights.size(), params.top_k));
  double spare = (1 - params.top_p) * total();
  for (; weights.size() > 1 && weights.back() <= spare; weights.pop_back()) spare -= weights.back();

  std::vector<double> probabilities(sorted.size());
  for (size_t i = 0; i < weights.size(); ++i) {
    probabilities[sorted[i].second] = weights[i] / total();
  }
  return probabilities;
}

Choice pick_choice() {
  const size_t size = one_in(10) ? 600 : pick(2, 30);
  const auto tokens = [&](size_t most) {
    std::vector<TokenId> picked(pick(0, most));
    for (TokenId& token : picked) token = static_cast<TokenId>(pick(0, size - 1));
    return picked;
  };
  Choice choice{.logits = Numbers(pick(0, 1'000'000)).ordinary(size, 3),
                .params{.temperature = pick_from<double>({1, 1, 0.6, 2, 0.05, 0}),
                        .top_k = pick_from<int64_t>({0, -1, 1, 2, 5, 12, 1000}),
                        .top_p = pick_from<double>({1, 1, 0.95, 0.8, 0.5, 1e-9}),
                        .min_p = pick_from<double>({0, 0, 0, 0.05, 0.3, 1}),
                        .repetition_penalty = pick_from<double>({1, 1, 1.8, 0.5}),
                        .presence_penalty = pick_from<double>({0, 0, 1.5, -1}),
                        .frequency_penalty = pick_from<double>({0, 0, 0.7, -0.4})},
                .prompt = tokens(8),
                .output = tokens(8)};
  for (const TokenId token : tokens(2)) choice.params.logit_bias[token] = one_in(2) ? 2.5F : -2.0F;
  if (one_in(4)) choice.params.allowed_token_ids = tokens(6);
  // One token is always left to choose.
  const auto& allowed = choice.params.allowed_token_ids;
  if (one_in(4)) choice.forbidden = tokens(4);
  const TokenId left = allowed.empty() ? 0 : allowed.front();
  std::erase(choice.forbidden, left);
  if (one_in(3)) {
    for (size_t word = 0; 64 * word < size; ++word) {
      choice.mask.push_back(
          pick_from<uint64_t>({0, ~uint64_t{0}, 0x8421'F00F'5A5A'C3A5, uint64_t{1} << 63U}));
    }
    choice.mask[left / 64] |= uint64_t{1} << (left % 64);
  }
  return choice;
}

TEST(Sampler, DrawsFromTheDistributionThatVllmDefines) {
  constexpr size_t kDraws = 3000;
  check_property(400, [] {
    const Choice choice = pick_choice();
    const std::vector<double> probabilities = defined_probabilities(choice);
    const std::vector<size_t> counts = choice.tally(kDraws);
    for (size_t token = 0; token < counts.size(); ++token) {
      const double p = probabilities[token];
      // Five standard deviations, and some room for rare tokens, whose counts are far from normal.
      const double slack = p == 0 || p == 1 ? 0 : 5 * std::sqrt(kDraws * p * (1 - p)) + 3;
      RC_ASSERT(std::abs(static_cast<double>(counts[token]) - kDraws * p) <= slack);
    }
  });
}

TEST(Sampler, TheSoftmaxOfTheProcessedLogitsIsThatDistribution) {
  check_property(400, [] {
    Choice choice = pick_choice();
    if (choice.params.temperature == 0) choice.params.temperature = 0.3;
    const std::vector<double> probabilities = defined_probabilities(choice);
    Sampler sampler;
    const std::span<const float> logits = sampler.processed(choice.logits, choice.spec());
    const double max = std::ranges::max(logits);
    double total = 0;
    for (const float logit : logits) total += std::exp(logit - max);
    for (size_t token = 0; token < probabilities.size(); ++token) {
      RC_ASSERT(std::abs(std::exp(logits[token] - max) / total - probabilities[token]) < 1e-4);
    }
  });
}

TEST(Sampler, GreedyLeavesTheProcessedLogitsUnscaledAndUncut) {
  const Choice choice{.logits{1, 5, 3}, .params{.temperature = 0, .top_k = 1}, .forbidden{0}};
  Sampler sampler;
  const std::span<const float> logits = sampler.processed(choice.logits, choice.spec());
  EXPECT_THAT(std::vector(logits.begin(), logits.end()), ElementsAre(-kInf, 5, 3));
}

TEST(Sampler, ChoosesNoTokenIfTheRulesTogetherLeaveNone) {
  Sampler sampler;
  for (const double temperature : {0, 1}) {
    Choice choice{
        .logits{1, 2, 3, 4}, .params{.temperature = temperature}, .forbidden{1}, .mask{0b0111}};
    choice.params.allowed_token_ids = {0, 1, 3};
    EXPECT_EQ(sampler.choose(choice.logits, choice.spec()), 0);
    choice.mask = {0b0110};
    EXPECT_EQ(sampler.choose(choice.logits, choice.spec()), backends::kNoToken);
  }
}

TEST(Sampler, GreedyTakesTheFirstOfEqualTokens) {
  const Choice choice{.logits{1, 5, 5, 2}, .params{.temperature = 0}};
  EXPECT_THAT(choice.tally(10), ElementsAre(0, 10, 0, 0));
}

TEST(Sampler, GreedyTakesTheFirstOfEqualTokensThatAreFarApart) {
  for (const size_t first : {0, 511, 512, 1100, 1536, 1602}) {
    Choice choice{.logits = std::vector<float>(1603, -2), .params{.temperature = 0}};
    choice.logits[first] = choice.logits.back() = -1;
    EXPECT_EQ(choice.tally(1)[first], 1) << first;
  }
}

TEST(Sampler, TokensThatTieSurviveTopKTogether) {
  const auto some = ::testing::Gt(0);
  const Choice choice{.logits{2, 1, 1, 0.9F}, .params{.top_k = 2}};
  EXPECT_THAT(choice.tally(200), ElementsAre(some, some, some, 0));
}

TEST(Sampler, TopKTellsCloseLogitsApartAtAnyTemperature) {
  const Choice choice{.logits = {1.002F, 1.001F, 1, 0}, .params = {.temperature = 1e6, .top_k = 2}};
  EXPECT_THAT(choice.tally(100), ElementsAre(::testing::Gt(0), ::testing::Gt(0), 0, 0));
}

TEST(Sampler, ExtremeLogitsAndParametersStillGiveTheLikeliestToken) {
  for (const loading::SamplingParams& params :
       std::vector<loading::SamplingParams>{{.temperature = 1e-5},
                                            {.temperature = 1e6, .top_p = 0.9},
                                            {.repetition_penalty = 1e-6}}) {
    const Choice choice{.logits{-3e38F, 3e38F, 0}, .params = params, .prompt{0, 1}};
    EXPECT_THAT(choice.tally(20), ElementsAre(0, 20, 0));
  }
}

TEST(Sampler, ADrawDependsOnTheSeedAndThePositionAlone) {
  Sampler sampler;
  const std::vector<float> logits(10'000);
  const auto draw = [&](uint64_t seed, const std::vector<TokenId>& output) {
    return sampler.choose(logits, Choice{.logits = logits, .output = output}.spec(seed));
  };
  const TokenId first = draw(1, {5});
  EXPECT_EQ((std::set{first, draw(2, {5}), draw(1, {}), draw(1, {5, 5}), draw(2, {})}).size(), 5);
  EXPECT_EQ(draw(1, {6}), first);
}

TEST(Sampler, LogprobsAreTheLogSoftmaxOfALargeVocabulary) {
  const std::vector<float> logits = Numbers(0).ordinary(150'001, 12);
  double total = 0;
  for (const double logit : logits) total += std::exp(logit);
  std::vector<float> sorted = logits;
  std::ranges::sort(sorted, std::greater());

  const Logprobs scores = Sampler().score(logits, 77, 20);
  EXPECT_EQ(sorted.at(scores.chosen.rank - 1), logits[77]);
  EXPECT_FLOAT_EQ(scores.chosen.logprob, static_cast<float>(logits[77] - std::log(total)));
  ASSERT_EQ(scores.top.size(), 20);
  for (size_t i = 0; i < scores.top.size(); ++i) {
    EXPECT_EQ(logits[scores.top[i].token], sorted[i]);
    EXPECT_FLOAT_EQ(scores.top[i].logprob, static_cast<float>(sorted[i] - std::log(total)));
  }
}

TEST(Sampler, RanksStartAtOneAndTiesGoToTheLowerId) {
  Sampler sampler;
  const std::vector<float> logits{1, 3, 1};
  for (const int64_t all : {-1, 3, 20}) {
    const Logprobs scores = sampler.score(logits, 2, all);
    EXPECT_THAT(scores.chosen, FieldsAre(2, _, 3));
    EXPECT_THAT(scores.top,
                ElementsAre(FieldsAre(1, _, 1), FieldsAre(0, _, 2), FieldsAre(2, _, 3)));
  }
  EXPECT_THAT(sampler.score(logits, 2, 0).top, ElementsAre());
}

TEST(Sampler, AcceptsOnlyFiniteLogits) {
  Sampler sampler;
  EXPECT_TRUE(sampler.sample(std::array{0.0F, -3e38F}, {}).is_finite);
  for (const float bad : {kNan, kInf, -kInf}) {
    EXPECT_FALSE(sampler.sample(std::array{0.0F, bad}, {}).is_finite);
  }
}

}  // namespace
}  // namespace isoline::engine
