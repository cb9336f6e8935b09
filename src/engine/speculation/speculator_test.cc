#include "engine/speculation/speculator.h"

#include <gmock/gmock.h>

#include "base/random.h"

namespace isoline::engine {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;

class Script final : public RequestState {
 public:
  explicit Script(std::vector<TokenId> tokens) : RequestState({.tokens = std::move(tokens)}) {}
  SamplePlan plan(size_t /*position*/, bool /*is_hurried*/) const override { return {}; }
  std::optional<Update> advance(backends::Sample /*sample*/) override { return {}; }
};

std::vector<TokenId> looked_up(std::vector<TokenId> tokens,
                               const loading::SpeculationOptions& options = {}) {
  Script work(std::move(tokens));
  const DraftRequest request{.work = &work, .drafts = 3};
  make_lookup(options)->draft({}, {&request, 1});
  return work.sequence().drafts;
}

TEST(Lookup, ContinuesTheLongestMatchAndOfEqualOnesTheLatest) {
  const std::vector<TokenId> tokens{1, 2, 3, 4, 5, 6, 9, 2, 3, 7, 8, 1, 2, 3};
  EXPECT_THAT(looked_up(tokens), ElementsAre(4, 5, 6));
  EXPECT_THAT(looked_up(tokens, {.longest_match = 2}), ElementsAre(7, 8, 1));
  EXPECT_THAT(looked_up(tokens, {.shortest_match = 4}), IsEmpty());
  EXPECT_THAT(looked_up({5}), IsEmpty());
}

TEST(Lookup, GoesRoundACycle) { EXPECT_THAT(looked_up({9, 1, 2, 1, 2}), ElementsAre(1, 2, 1)); }

// Guesses zeros, as a network would: only when it is asked to.
class Zeros final : public Drafter {
  void draft(const backends::Step& /*step*/, std::span<const DraftRequest> requests) override {
    for (const DraftRequest& request : requests)
      request.sequence().drafts.assign(request.drafts, 0);
  }
};

// Generates on an imagined machine, where a step takes a second and each draft adds `price`. Times
// are measured with some noise. Returns tokens per second.
double speed(double price, const std::function<double(size_t position)>& chance_of_zero) {
  constexpr size_t kTokens = 4000;
  Speculator speculator({.drafts = 8}, std::make_unique<Zeros>());
  Script work({1});
  Sequence& sequence = work.sequence();
  const RandomStream random(1);
  double total = 0;
  while (sequence.tokens.size() < kTokens) {
    const size_t first = sequence.tokens.size() - 1;
    const size_t drafts = sequence.drafts.size();
    do {
      const size_t position = sequence.tokens.size();
      sequence.tokens.push_back(random.uniform(position) < chance_of_zero(position) ? 0 : 1);
    } while (sequence.tokens.back() == 0 && sequence.tokens.size() - first - 1 <= drafts);
    const double seconds = 1 + price * static_cast<double>(drafts);
    total += seconds;
    DraftRequest request{&work, {&sequence, first, 1 + drafts, 1 + drafts, drafts}, 0, kTokens};
    speculator.follow({}, seconds * (0.85 + 0.3 * random.uniform(kTokens + first)), {&request, 1});
  }
  return kTokens / total;
}

TEST(Speculator, CostsUnderThreePercentAtAnyPriceAndChance) {
  for (const double price : {0.02, 0.1, 0.3, 0.6, 1.0, 1.5}) {
    for (const double chance : {0.0, 0.1, 0.3, 0.6, 0.9}) {
      EXPECT_GT(speed(price, [&](size_t /*position*/) { return chance; }), 0.97)
          << price << " " << chance;
    }
  }
}

TEST(Speculator, GainsNearlyAllThatTheBestFixedLengthWould) {
  EXPECT_GT(speed(0.1, [](size_t /*position*/) { return 1.0; }), 0.9 * 9 / 1.8);
  EXPECT_GT(speed(0.2, [](size_t /*position*/) { return 0.7; }), 0.9 * 2.533 / 1.6);
}

TEST(Speculator, NoticesWhenDraftsBeginToPay) {
  EXPECT_GT(speed(0.1, [](size_t position) { return position < 1000 ? 0.0 : 1.0; }), 2.0);
}

}  // namespace
}  // namespace isoline::engine
