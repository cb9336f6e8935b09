#include "backends/interface/fixed_batch.h"

#include <gmock/gmock.h>

#include <map>

#include "support/errors.h"

namespace isoline::backends {
namespace {

using testing::HasSubstr;
using Wanted = FixedBatch::Wanted;

// A token's one logit is the sum of its sequence so far, read back from a paged cache.
class Adder final : public Backend {
 public:
  explicit Adder(const Capacity& capacity) : capacity_(capacity) {}

  MatrixView run(const Step& step, const Observer& /*observer*/) override {
    EXPECT_LE(step.tokens.size(), capacity_.tokens);
    EXPECT_LE(step.outputs.size(), capacity_.outputs);
    ++steps;
    std::vector<float> sums;
    for_each_token(step, [&](size_t row, const Chunk& chunk, size_t position) {
      const auto slot = [&](size_t at) -> float& {
        return cache_.at(chunk.block_table[at / kBlockTokens] * kBlockTokens + at % kBlockTokens);
      };
      slot(position) = static_cast<float>(step.tokens[row]) + (position ? slot(position - 1) : 0);
      sums.push_back(slot(position));
    });
    logits_ = {};
    for (const size_t row : step.outputs) logits_.append({&sums[row], 1});
    return logits_.view();
  }
  Rounding rounding() const override { return {}; }
  std::string describe() const override { return "adder"; }

  size_t steps = 0;

 private:
  Capacity capacity_;
  std::vector<float> cache_ = std::vector<float>(capacity_.blocks * kBlockTokens);
  Matrix logits_;
};

using Logits = std::map<std::pair<size_t, size_t>, float>;  // By sequence and position.

// Appends `count` ones to the first sequence, twos to the second, and so on.
Logits append(FixedBatch& batch, size_t count, Wanted wanted) {
  std::vector<std::vector<TokenId>> tokens;
  while (tokens.size() < batch.size()) {
    tokens.emplace_back(count, static_cast<TokenId>(tokens.size() + 1));
  }
  Logits logits;
  batch.append(tokens, wanted, {.on_logits = [&](size_t sequence, size_t position, auto row) {
                 EXPECT_TRUE(logits.try_emplace({sequence, position}, row[0]).second);
               }});
  return logits;
}

Logits sums(size_t sequences, size_t first, size_t end) {
  Logits logits;
  for (size_t sequence = 0; sequence < sequences; ++sequence) {
    for (size_t at = first; at < end; ++at) {
      logits[{sequence, at}] = static_cast<float>((sequence + 1) * (at + 1));
    }
  }
  return logits;
}

TEST(FixedBatch, GivesTheWantedLogitsWithinAnyCapacity) {
  for (const size_t tokens : {1, 2, 7, 70, 500}) {
    for (const size_t outputs : {1, 2, 64}) {
      const Capacity capacity{tokens, outputs, 6};
      Adder backend(capacity);
      FixedBatch batch(backend, capacity, 3, 100);
      EXPECT_EQ(append(batch, 70, Wanted::kLast), sums(3, 69, 70));
      EXPECT_EQ(append(batch, 30, Wanted::kAll), sums(3, 70, 100));
      batch.rewind(63);
      EXPECT_EQ(append(batch, 2, Wanted::kAll), sums(3, 63, 65));
    }
  }
}

TEST(FixedBatch, FillsEachStep) {
  const Capacity capacity{10, 10, 3};
  Adder backend(capacity);
  FixedBatch batch(backend, capacity, 3, 64);
  append(batch, 13, Wanted::kLast);
  EXPECT_EQ(backend.steps, 4);
}

TEST(FixedBatch, RefusesWhatTheCacheCannotHold) {
  const Capacity capacity{10, 10, 3};
  Adder backend(capacity);
  EXPECT_THAT(test::error_of([&] { FixedBatch(backend, capacity, 2, 65); }),
              HasSubstr("need a cache of 256 tokens, and it holds 192"));
  FixedBatch batch(backend, capacity, 2, 5);
  EXPECT_THAT(test::error_of([&] { append(batch, 6, Wanted::kLast); }), HasSubstr("outgrown"));
}

}  // namespace
}  // namespace isoline::backends
