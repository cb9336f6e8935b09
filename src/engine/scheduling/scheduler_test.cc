#include "engine/scheduling/scheduler.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <list>

namespace isoline::engine {
namespace {

using backends::kBlockTokens;
using ::testing::_;
using ::testing::ElementsAre;
using ::testing::FieldsAre;
using ::testing::IsEmpty;

Sequence prompt_of(size_t length) {
  return {.tokens = std::vector<TokenId>(length), .first_output = length - 1};
}

// Takes a slice's logits as the engine does: those of the last token give the next one.
void consume(const ScheduledSeq& scheduled) {
  Sequence& sequence = *scheduled.sequence;
  sequence.first_output += scheduled.outputs;
  if (sequence.first_output == sequence.tokens.size()) sequence.tokens.push_back(0);
}

std::vector<ScheduledSeq> step(Scheduler& scheduler) {
  const std::span<const ScheduledSeq> plan = scheduler.plan();
  scheduler.commit();
  std::ranges::for_each(plan, consume);
  return {plan.begin(), plan.end()};
}

TEST(BlockPool, KnowsWhichUnusedBlocksComeNext) {
  BlockPool pool(6);
  const backends::BlockId first = pool.allocate();
  pool.allocate();
  EXPECT_EQ(pool.unused_among_next(3), (Range{2, 3}));
  EXPECT_EQ(pool.unused_among_next(9), (Range{2, 4}));
  pool.release(first);
  EXPECT_EQ(pool.unused_among_next(1).count, 0);
  EXPECT_EQ(pool.unused_among_next(2), (Range{2, 1}));
  EXPECT_EQ(pool.allocate(), first);
  EXPECT_EQ(pool.allocate(), 2);
}

TEST(Scheduler, DecodingSharesItsStepsWithTheChunksOfALongPrompt) {
  Scheduler scheduler({.tokens = 10, .outputs = 10, .blocks = 4}, 2);
  Sequence brief = prompt_of(3);
  Sequence lengthy = prompt_of(20);
  scheduler.add(brief);
  scheduler.add(lengthy);
  EXPECT_THAT(step(scheduler),
              ElementsAre(FieldsAre(&brief, 0, 3, 1, 0), FieldsAre(&lengthy, 0, 7, 0, 0)));
  EXPECT_THAT(step(scheduler),
              ElementsAre(FieldsAre(&brief, 3, 1, 1, 0), FieldsAre(&lengthy, 7, 9, 0, 0)));
  EXPECT_THAT(step(scheduler),
              ElementsAre(FieldsAre(&brief, 4, 1, 1, 0), FieldsAre(&lengthy, 16, 4, 1, 0)));
}

TEST(Scheduler, AFullCachePreemptsTheNewestWhichLaterStartsAgain) {
  Scheduler scheduler({.tokens = 200, .outputs = 2, .blocks = 2}, 2);
  Sequence older = prompt_of(kBlockTokens);
  Sequence newer = prompt_of(5);
  scheduler.add(older);
  scheduler.add(newer);
  EXPECT_EQ(step(scheduler).size(), 2);
  EXPECT_THAT(step(scheduler), ElementsAre(FieldsAre(&older, kBlockTokens, 1, 1, 0)));
  EXPECT_EQ(scheduler.preemptions(), 1);
  scheduler.remove(older);
  EXPECT_THAT(step(scheduler), ElementsAre(FieldsAre(&newer, 0, 6, 1, 0)));
}

TEST(Scheduler, ReusesBlocksBeforeTouchingNewOnes) {
  Scheduler scheduler({.tokens = 200, .outputs = 1, .blocks = 100}, 1);
  for (int round = 0; round < 2; ++round) {
    Sequence sequence = prompt_of(kBlockTokens + 1);
    scheduler.add(sequence);
    step(scheduler);
    EXPECT_THAT(sequence.block_table, ElementsAre(0, 1));
    scheduler.remove(sequence);
  }
}

TEST(Scheduler, AnUrgentSequenceGoesFirstAndIsPreemptedLast) {
  Scheduler scheduler({.tokens = 200, .outputs = 2, .blocks = 2}, 2);
  Sequence older = prompt_of(5);
  Sequence urgent = prompt_of(kBlockTokens);
  urgent.priority = -1;
  scheduler.add(older);
  scheduler.add(urgent);
  EXPECT_THAT(step(scheduler), ElementsAre(FieldsAre(&urgent, 0, kBlockTokens, 1, 0),
                                           FieldsAre(&older, 0, 5, 1, 0)));
  EXPECT_THAT(step(scheduler), ElementsAre(FieldsAre(&urgent, kBlockTokens, 1, 1, 0)));
}

TEST(Fairness, AShortPromptPassesALongOneWhichKeepsHalfOfEachStep) {
  Scheduler scheduler({.tokens = 10, .outputs = 10, .blocks = 20}, 10);
  Sequence lengthy = prompt_of(100);
  scheduler.add(lengthy);
  step(scheduler);
  Sequence brief = prompt_of(3);
  Sequence medium = prompt_of(50);
  scheduler.add(medium);
  scheduler.add(brief);
  EXPECT_THAT(step(scheduler),
              ElementsAre(FieldsAre(&lengthy, 10, 5, 0, 0), FieldsAre(&medium, 0, 2, 0, 0),
                          FieldsAre(&brief, 0, 3, 1, 0)));
}

TEST(Fairness, AWaitingPromptGetsItsHalfOnceItIsTheOldest) {
  Scheduler scheduler({.tokens = 10, .outputs = 10, .blocks = 20}, 10);
  Sequence first = prompt_of(30);
  scheduler.add(first);
  step(scheduler);
  Sequence lengthy = prompt_of(100);
  scheduler.add(lengthy);
  std::list<Sequence> passing;
  for (const size_t length : {19, 18, 17}) scheduler.add(passing.emplace_back(prompt_of(length)));
  while (first.computed < 30) step(scheduler);
  scheduler.remove(first);
  EXPECT_EQ(lengthy.computed, 0);
  step(scheduler);
  EXPECT_EQ(lengthy.computed, 5);
}

TEST(Fairness, ARequestOfSeveralShortPromptsPassesALongOneTogether) {
  Scheduler scheduler({.tokens = 20, .outputs = 10, .blocks = 20}, 10);
  Sequence lengthy = prompt_of(100);
  scheduler.add(lengthy);
  step(scheduler);
  std::list<Sequence> prompts(3, prompt_of(3));
  for (Sequence& prompt : prompts) {
    prompt.request = 1;
    scheduler.add(prompt);
  }
  EXPECT_EQ(step(scheduler).size(), 4);
  EXPECT_EQ(prompts.back().tokens.size(), 4);
}

TEST(Fairness, PromptsOfEqualLengthAreServedAsTheyArrived) {
  Scheduler scheduler({.tokens = 10, .outputs = 10, .blocks = 20}, 10);
  Sequence first = prompt_of(15);
  Sequence second = prompt_of(15);
  scheduler.add(first);
  scheduler.add(second);
  EXPECT_THAT(step(scheduler), ElementsAre(FieldsAre(&first, 0, 10, 0, 0)));
  EXPECT_THAT(step(scheduler),
              ElementsAre(FieldsAre(&first, 10, 5, 1, 0), FieldsAre(&second, 0, 5, 0, 0)));
}

TEST(Fairness, TheLongestChunkHoldsOnlyWhileThereAreOthers) {
  Scheduler scheduler({.tokens = 10, .outputs = 10, .blocks = 20}, 10, {.longest_chunk = 4});
  Sequence first = prompt_of(50);
  Sequence second = prompt_of(50);
  scheduler.add(first);
  EXPECT_THAT(step(scheduler), ElementsAre(FieldsAre(&first, 0, 10, 0, 0)));
  scheduler.add(second);
  EXPECT_THAT(step(scheduler),
              ElementsAre(FieldsAre(&first, 10, 4, 0, 0), FieldsAre(&second, 0, 4, 0, 0)));
}

TEST(Fairness, ARequestOfManyChoicesNeitherKeepsOutNorPreemptsAnother) {
  // It runs out of places, then of tokens, and then of blocks.
  for (const backends::Capacity& capacity :
       {backends::Capacity{64, 16, 200}, {16, 16, 200}, {64, 16, 12}}) {
    Scheduler scheduler(capacity, 16);
    std::list<Sequence> choices(100, prompt_of(3));
    for (Sequence& choice : choices) {
      choice.request = 1;
      scheduler.add(choice);
    }
    for (int i = 0; i < 20; ++i) step(scheduler);
    Sequence other = prompt_of(8);
    scheduler.add(other);
    for (size_t steps = 1; steps < 2 * kBlockTokens; ++steps) {
      step(scheduler);
      ASSERT_EQ(other.tokens.size(), 8 + steps) << capacity.tokens << ", " << capacity.blocks;
    }
    EXPECT_GT(choices.front().tokens.size(), 2 * kBlockTokens);
  }
}

// How many tokens it finds in the cache.
size_t run_alone(Scheduler& scheduler, Sequence sequence) {
  scheduler.add(sequence);
  step(scheduler);
  scheduler.remove(sequence);
  return sequence.reused.value();
}

TEST(PrefixCache, ReusesWholeUnitsBeforeTheLastTokenWithinAScope) {
  for (const auto& [unit, expected] : {std::pair(1, 255), {16, 240}, {64, 192}, {128, 128}}) {
    Scheduler scheduler({.tokens = 300, .outputs = 1, .blocks = 20}, 1, {.reuse_unit = unit});
    Sequence sequence = prompt_of(256);
    EXPECT_EQ(run_alone(scheduler, sequence), 0);
    EXPECT_EQ(run_alone(scheduler, sequence), expected);
    sequence.cache_namespace[0] = 1;
    EXPECT_EQ(run_alone(scheduler, sequence), 0);
    scheduler.forget_prefixes();
    EXPECT_EQ(run_alone(scheduler, sequence), 0);
  }
}

TEST(PrefixCache, KeepsWhatASequenceDecodedForItsNextTurn) {
  Scheduler scheduler({.tokens = 300, .outputs = 1, .blocks = 20}, 1, {.reuse_unit = 1});
  Sequence first = prompt_of(10);
  scheduler.add(first);
  while (first.computed < 100) step(scheduler);
  scheduler.remove(first);
  EXPECT_EQ(run_alone(scheduler, prompt_of(120)), 100);
}

TEST(PrefixCache, SequencesThatArriveTogetherComputeTheirCommonPrefixOnce) {
  constexpr size_t kCommon = 256;
  constexpr size_t kOwn = 5;
  for (const size_t unit : {1, 16, 64, 128}) {
    for (const size_t budget : {50, 100, 2000}) {
      Scheduler scheduler({.tokens = budget, .outputs = 4, .blocks = 40}, 4, {.reuse_unit = unit});
      std::list<Sequence> sequences(4, prompt_of(kCommon + kOwn));
      TokenId differs = 0;
      for (Sequence& sequence : sequences) {
        sequence.tokens[kCommon] = ++differs;
        scheduler.add(sequence);
      }
      size_t computed = 0;
      while (scheduler.running() + scheduler.waiting() > 0) {
        for (const ScheduledSeq& scheduled : step(scheduler)) {
          computed += scheduled.length;
          if (scheduled.outputs > 0) scheduler.remove(*scheduled.sequence);
        }
      }
      EXPECT_EQ(computed, kCommon + 4 * kOwn) << "unit " << unit << ", budget " << budget;
    }
  }
}

TEST(PrefixCache, AStepThatFailsPublishesNothing) {
  Scheduler scheduler({.tokens = 300, .outputs = 1, .blocks = 20}, 1, {.reuse_unit = 1});
  run_alone(scheduler, prompt_of(70));
  Sequence failed = prompt_of(100);
  scheduler.add(failed);
  scheduler.plan();
  scheduler.remove(failed);
  EXPECT_EQ(run_alone(scheduler, prompt_of(200)), 70);
}

const backends::Capacity kRecurrent{.tokens = 2000, .outputs = 4, .blocks = 60, .state_blocks = 2};

// It parts from prompt_of's at `position`.
Sequence fork_of(size_t length, size_t position, TokenId token) {
  Sequence sequence = prompt_of(length);
  sequence.tokens[position] = token;
  return sequence;
}

// The lengths at which it takes snapshots.
std::vector<size_t> snapshots_of(Scheduler& scheduler, Sequence sequence) {
  scheduler.add(sequence);
  std::vector<size_t> lengths;
  while (sequence.computed < sequence.tokens.size()) {
    scheduler.plan();
    for (const backends::Snapshot& snapshot : sequence.snapshots)
      lengths.push_back(snapshot.length);
    scheduler.commit();
  }
  scheduler.remove(sequence);
  return lengths;
}

TEST(Snapshots, OneIsTakenBeforeThePromptsLastTokensAndOneIsLeftAtItsEnd) {
  Scheduler scheduler(kRecurrent, 1, {.reuse_unit = 16});
  EXPECT_THAT(snapshots_of(scheduler, prompt_of(103)), ElementsAre(80));
  EXPECT_EQ(run_alone(scheduler, prompt_of(120)), 103);
  EXPECT_EQ(run_alone(scheduler, fork_of(120, 102, 1)), 80);
  EXPECT_EQ(run_alone(scheduler, fork_of(120, 79, 1)), 0);
  scheduler.forget_prefixes();
  EXPECT_EQ(run_alone(scheduler, prompt_of(130)), 0);
}

TEST(Snapshots, OneIsTakenWherePromptsPartWays) {
  backends::Capacity capacity = kRecurrent;
  capacity.tokens = 48;
  Scheduler scheduler(capacity, 1, {.reuse_unit = 16});
  EXPECT_THAT(snapshots_of(scheduler, prompt_of(200)), ElementsAre(192));
  EXPECT_THAT(snapshots_of(scheduler, fork_of(200, 100, 1)), ElementsAre(96, 192));
  EXPECT_EQ(run_alone(scheduler, fork_of(200, 100, 2)), 96);
}

TEST(Snapshots, TheLatestOnASequencesOwnWayIsFoundAmongOthersInItsBlock) {
  Scheduler scheduler(kRecurrent, 1, {.reuse_unit = 4});
  run_alone(scheduler, prompt_of(20));
  run_alone(scheduler, fork_of(40, 22, 1));
  EXPECT_EQ(run_alone(scheduler, fork_of(40, 22, 2)), 20);
}

TEST(Snapshots, SequencesThatArriveTogetherWaitForOneWhereTheyPart) {
  Scheduler scheduler(kRecurrent, 4, {.reuse_unit = 16});
  Sequence first = fork_of(200, 100, 1);
  Sequence second = fork_of(200, 100, 2);
  scheduler.add(first);
  scheduler.add(second);
  EXPECT_THAT(step(scheduler), ElementsAre(FieldsAre(&first, 0, 200, 1, 0)));
  EXPECT_THAT(step(scheduler), ElementsAre(_, FieldsAre(&second, 96, 104, 1, 0)));
}

TEST(Snapshots, WithoutRoomNoneIsTakenAndOneThatIsLeftIsTakenOver) {
  Scheduler scheduler({.tokens = 200, .outputs = 1, .blocks = 5, .state_blocks = 2}, 1,
                      {.reuse_unit = 16});
  EXPECT_THAT(snapshots_of(scheduler, prompt_of(100)), IsEmpty());
  EXPECT_EQ(run_alone(scheduler, prompt_of(120)), 100);
  EXPECT_EQ(run_alone(scheduler, prompt_of(110)), 0);
}

TEST(Snapshots, NoneIsTakenWithoutAPrefixCache) {
  Scheduler scheduler(kRecurrent, 1);
  EXPECT_THAT(snapshots_of(scheduler, prompt_of(100)), IsEmpty());
  EXPECT_EQ(run_alone(scheduler, prompt_of(120)), 0);
}

Sequence prompt_for(AdapterId adapter) {
  Sequence sequence = prompt_of(3);
  sequence.adapter = adapter;
  return sequence;
}

TEST(AdapterTurns, TheBaseModelPassesAnAdapterThatIsNotReady) {
  bool ready = false;
  Scheduler scheduler({.tokens = 10, .outputs = 2, .blocks = 4}, 2,
                      {.keep_ready = [&](std::vector<AdapterId>& ids) { ids.resize(ready); }});
  Sequence adapted = prompt_for(1);
  Sequence base = prompt_for(kBaseModel);
  scheduler.add(adapted);
  EXPECT_THAT(step(scheduler), IsEmpty());
  scheduler.add(base);
  EXPECT_THAT(step(scheduler), ElementsAre(FieldsAre(&base, 0, 3, 1, 0)));
  ready = true;
  EXPECT_THAT(step(scheduler),
              ElementsAre(FieldsAre(&adapted, 0, 3, 1, 0), FieldsAre(&base, 3, 1, 1, 0)));
}

TEST(AdapterTurns, WhileAnotherWaitsAnAdapterAdmitsOnlyThoseWhoHadArrived) {
  Scheduler scheduler({.tokens = 20, .outputs = 4, .blocks = 4}, 4, {.keep_ready = [](auto&) {}});
  const auto of = [](Sequence& sequence) { return FieldsAre(&sequence, _, _, _, 0); };
  Sequence first = prompt_for(1);
  Sequence other = prompt_for(2);
  Sequence second = prompt_for(1);
  Sequence late = prompt_for(1);
  for (Sequence* sequence : {&first, &other, &second}) scheduler.add(*sequence);
  EXPECT_THAT(step(scheduler), ElementsAre(of(first), of(second)));
  scheduler.add(late);
  EXPECT_THAT(step(scheduler), ElementsAre(of(first), of(second)));
  scheduler.remove(first);
  scheduler.remove(second);
  EXPECT_THAT(step(scheduler), ElementsAre(of(other)));
}

}  // namespace
}  // namespace isoline::engine
