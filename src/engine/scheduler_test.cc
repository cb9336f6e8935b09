#include "engine/scheduler.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <list>
#include <set>

#include "base/arithmetic.h"
#include "support/property.h"

namespace isoline::engine {
namespace {

using backends::kBlockTokens;
using test::one_in;
using test::pick;
using ::testing::ElementsAre;
using ::testing::FieldsAre;

Sequence prompt_of(size_t length) {
  return {.tokens = std::vector<TokenId>(length), .first_output = length - 1};
}

// Takes a slice's logits as the engine does: those of the last token give the next one.
void consume(const Slice& slice) {
  Sequence& sequence = *slice.sequence;
  sequence.first_output += slice.outputs;
  if (sequence.first_output == sequence.tokens.size()) sequence.tokens.push_back(0);
}

// An engine without a model. Its cache records whose token each slot holds.
class Simulation {
 public:
  Simulation(const backends::Capacity& capacity, size_t max_running)
      : capacity_(capacity),
        max_running_(max_running),
        scheduler_(capacity, max_running),
        cache_(capacity.blocks * kBlockTokens) {}

  const Scheduler& scheduler() const { return scheduler_; }
  size_t size() const { return jobs_.size(); }

  void add(size_t prompt, size_t total, bool scored) {
    Job& job = jobs_.emplace_back(Job{prompt_of(prompt), ++arrivals_, total});
    if (scored) job.first_output = 0;
    scheduler_.add(job);
  }

  void cancel(size_t index) {
    const auto job = std::next(jobs_.begin(), static_cast<ptrdiff_t>(index));
    scheduler_.remove(*job);
    jobs_.erase(job);
  }

  void step() {
    if (jobs_.empty()) return;
    const size_t oldest_computed = jobs_.front().computed;
    const std::span<const Slice> plan = scheduler_.plan();
    // The oldest always advances, which is why every sequence finishes.
    RC_ASSERT(jobs_.front().computed > oldest_computed);
    check_budgets(plan);
    check_blocks();
    for (const Slice& slice : plan) compute(slice);
    jobs_.remove_if([&](Job& job) {
      const bool finished = job.tokens.size() > job.total;
      if (finished) scheduler_.remove(job);
      return finished;
    });
  }

 private:
  struct Job : Sequence {
    size_t arrival;
    size_t total;  // How many tokens it will have put in the cache when it finishes.
  };

  void check_budgets(std::span<const Slice> plan) const {
    size_t tokens = 0;
    size_t outputs = 0;
    size_t arrival = 0;
    for (const Slice& slice : plan) {
      RC_ASSERT(slice.length > 0U);
      RC_ASSERT(static_cast<Job*>(slice.sequence)->arrival > arrival);
      arrival = static_cast<Job*>(slice.sequence)->arrival;
      tokens += slice.length;
      outputs += slice.outputs;
    }
    RC_ASSERT(tokens <= capacity_.tokens);
    RC_ASSERT(outputs <= capacity_.outputs);
  }

  void check_blocks() const {
    std::set<backends::BlockId> held;
    size_t running = 0;
    for (const Job& job : jobs_) {
      for (const backends::BlockId block : job.blocks) RC_ASSERT(held.insert(block).second);
      RC_ASSERT(job.blocks.size() <= ceil_div(job.tokens.size(), kBlockTokens));
      if (!job.blocks.empty()) ++running;
    }
    RC_ASSERT(held.size() + scheduler_.free_blocks() == capacity_.blocks);
    RC_ASSERT(running <= max_running_);
  }

  void compute(const Slice& slice) {
    const Job& job = *static_cast<Job*>(slice.sequence);
    const size_t end = slice.first_position + slice.length;
    RC_ASSERT(end <= job.tokens.size());
    bool earlier_tokens_are_cached = true;
    for (size_t position = 0; position < end; ++position) {
      auto& slot = cache_.at(job.blocks.at(position / kBlockTokens) * kBlockTokens +
                             position % kBlockTokens);
      if (position >= slice.first_position) slot = {job.arrival, position};
      if (slot != std::pair(job.arrival, position)) earlier_tokens_are_cached = false;
    }
    RC_ASSERT(earlier_tokens_are_cached);
    // Each wanted position gets its logits once, in order, even if it is computed again.
    RC_ASSERT(slice.outputs <= slice.length);
    RC_ASSERT(end - slice.outputs == std::min(end, job.first_output));
    consume(slice);
  }

  backends::Capacity capacity_;
  size_t max_running_;
  Scheduler scheduler_;
  std::vector<std::pair<size_t, size_t>> cache_;
  std::list<Job> jobs_;
  size_t arrivals_ = 0;
};

TEST(Scheduler, FinishesEverySequenceWithinItsBudgetsAndConservesBlocks) {
  size_t preemptions = 0;
  test::check_property(200, [&] {
    const size_t tokens = pick(1, one_in(4) ? 4 : 200);
    const backends::Capacity capacity{tokens, pick(1, tokens), pick(1, 8)};
    Simulation simulation(capacity, pick(1, 6));
    for (size_t arrivals = pick(1, 12); arrivals > 0; --arrivals) {
      const size_t total = pick(1, capacity.blocks * kBlockTokens);
      simulation.add(pick(1, total), total, /*scored=*/one_in(3));
      for (size_t steps = pick(0, 30); steps > 0; --steps) simulation.step();
      if (simulation.size() > 0 && one_in(4)) simulation.cancel(pick(0, simulation.size() - 1));
    }
    while (simulation.size() > 0) simulation.step();
    RC_ASSERT(simulation.scheduler().free_blocks() == capacity.blocks);
    preemptions += simulation.scheduler().preemptions();
  });
  EXPECT_GT(preemptions, 50) << "the cases must put the cache under pressure";
}

std::vector<Slice> step(Scheduler& scheduler) {
  const std::span<const Slice> plan = scheduler.plan();
  std::ranges::for_each(plan, consume);
  return {plan.begin(), plan.end()};
}

TEST(Scheduler, DecodingSharesItsStepsWithTheChunksOfALongPrompt) {
  Scheduler scheduler({.tokens = 10, .outputs = 10, .blocks = 4}, 2);
  Sequence brief = prompt_of(3);
  Sequence lengthy = prompt_of(20);
  scheduler.add(brief);
  scheduler.add(lengthy);
  EXPECT_THAT(step(scheduler),
              ElementsAre(FieldsAre(&brief, 0, 3, 1), FieldsAre(&lengthy, 0, 7, 0)));
  EXPECT_THAT(step(scheduler),
              ElementsAre(FieldsAre(&brief, 3, 1, 1), FieldsAre(&lengthy, 7, 9, 0)));
  EXPECT_THAT(step(scheduler),
              ElementsAre(FieldsAre(&brief, 4, 1, 1), FieldsAre(&lengthy, 16, 4, 1)));
}

TEST(Scheduler, AFullCachePreemptsTheNewestWhichLaterStartsAgain) {
  Scheduler scheduler({.tokens = 200, .outputs = 2, .blocks = 2}, 2);
  Sequence older = prompt_of(kBlockTokens);
  Sequence newer = prompt_of(5);
  scheduler.add(older);
  scheduler.add(newer);
  EXPECT_EQ(step(scheduler).size(), 2);
  EXPECT_THAT(step(scheduler), ElementsAre(FieldsAre(&older, kBlockTokens, 1, 1)));
  EXPECT_EQ(scheduler.preemptions(), 1);
  scheduler.remove(older);
  EXPECT_THAT(step(scheduler), ElementsAre(FieldsAre(&newer, 0, 6, 1)));
}

TEST(Scheduler, ReusesBlocksBeforeTouchingNewOnes) {
  Scheduler scheduler({.tokens = 200, .outputs = 1, .blocks = 100}, 1);
  for (int round = 0; round < 2; ++round) {
    Sequence sequence = prompt_of(kBlockTokens + 1);
    scheduler.add(sequence);
    step(scheduler);
    EXPECT_THAT(sequence.blocks, ElementsAre(0, 1));
    scheduler.remove(sequence);
  }
}

}  // namespace
}  // namespace isoline::engine
