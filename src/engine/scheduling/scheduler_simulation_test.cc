#include <gmock/gmock.h>

#include <algorithm>
#include <list>
#include <set>

#include "base/arithmetic.h"
#include "engine/scheduling/scheduler.h"
#include "support/property.h"

namespace isoline::engine {
namespace {

using backends::kBlockTokens;
using test::one_in;
using test::pick;
using test::pick_from;

struct Job : Sequence {
  size_t total;  // How many tokens it will have put in the cache when it finishes.
  size_t most_drafts = 0;
};

Job job_of(std::vector<TokenId> prompt, size_t total, AdapterId adapter = kBaseModel) {
  const size_t last = prompt.size() - 1;
  Job job{{.tokens = std::move(prompt), .first_output = last, .adapter = adapter}, total};
  job.cache_namespace[1] = static_cast<unsigned char>(adapter);
  return job;
}

// How often the cases met what they are meant to try.
struct Coverage {
  size_t preemptions = 0;
  size_t shares = 0;
  size_t copies = 0;
  size_t stalls = 0;
  size_t snapshots = 0;
  size_t restored = 0;    // Sequences that started from a copy of a state.
  size_t taken_over = 0;  // Those that had no room for one.
  size_t failed_snapshots = 0;
  size_t drafts_taken = 0;
  size_t drafts_refused = 0;
  size_t resumed_past_window = 0;  // Sequences that reused a prefix without its first blocks.
};

// An engine without a model. Each slot of its cache holds a hash of the scope and the tokens that
// led to it, as keys and values depend on both. So does each block of a recurrent state.
class Simulation {
 public:
  // Adapters are ready once they have had their turn for `delay` steps. None are served without it.
  Simulation(const backends::Capacity& capacity, size_t max_running, SchedulingRules rules,
             std::optional<size_t> delay, Coverage& coverage)
      : capacity_(capacity),
        max_running_(max_running),
        rules_(std::move(rules)),
        scheduler_(capacity, max_running, with_loader(rules_, delay)),
        cache_(capacity.blocks),
        coverage_(coverage) {}

  Scheduler& scheduler() { return scheduler_; }
  const std::list<Job>& jobs() const { return jobs_; }

  void add(Job job) { scheduler_.add(jobs_.emplace_back(std::move(job))); }

  void cancel(size_t index) {
    const auto job = std::next(jobs_.begin(), static_cast<ptrdiff_t>(index));
    scheduler_.remove(*job);
    jobs_.erase(job);
  }

  void step() {
    if (jobs_.empty()) return;
    const Job& first = *std::ranges::min_element(jobs_, {}, &Job::turn);
    const bool first_runs = !first.block_table.empty();
    const size_t first_computed = first.computed;
    std::set<const Sequence*> waiting;
    for (const Job& job : jobs_) {
      if (job.block_table.empty()) waiting.insert(&job);
    }
    const std::span<const ScheduledSeq> plan = scheduler_.plan();
    // Once it runs, the first in line always advances, which is why every sequence finishes.
    if (first_runs) RC_ASSERT(first.computed > first_computed);
    if (plan.empty()) check_stall();
    check_budgets(plan);
    check_blocks();
    for (const auto [from, to] : scheduler_.copies()) cache_.at(to) = cache_.at(from);
    coverage_.copies += scheduler_.copies().size();
    for (const ScheduledSeq& scheduled : plan) {
      if (waiting.contains(scheduled.sequence)) count_start(scheduled);
    }
    // As in a backend, all of a step's writes come before its reads.
    for (const ScheduledSeq& scheduled : plan) write(scheduled);
    for (const ScheduledSeq& scheduled : plan) carry_state(scheduled);
    if (!plan.empty()) scheduler_.commit();
    for (const ScheduledSeq& scheduled : plan) read(scheduled);
    scheduler_.settle_drafts();
    for (const ScheduledSeq& scheduled : plan) draft(static_cast<Job&>(*scheduled.sequence));
    jobs_.remove_if([&](Job& job) {
      const bool finished = job.tokens.size() > job.total;
      if (finished) scheduler_.remove(job);
      return finished;
    });
  }

  // The backend throws after spoiling what it was to write, and every job fails.
  void fail_step() {
    for (const ScheduledSeq& scheduled : scheduler_.plan()) {
      for (size_t i = 0; i < scheduled.length * groups(); ++i)
        slot(*scheduled.sequence, scheduled.first_position + i / groups(), i % groups()) = 0;
      store_state(scheduled.sequence->state, 0);
      for (const auto& [length, blocks] : scheduled.sequence->snapshots) store_state(blocks, 0);
      coverage_.failed_snapshots += scheduled.sequence->snapshots.size();
    }
    while (!jobs_.empty()) cancel(0);
  }

  void finish() {
    for (size_t steps = 0; !jobs_.empty(); ++steps) {
      RC_ASSERT(steps < 100'000U);
      step();
    }
    RC_ASSERT(scheduler_.free_blocks() == capacity_.blocks);
    coverage_.preemptions += scheduler_.preemptions();
  }

 private:
  SchedulingRules with_loader(SchedulingRules rules, std::optional<size_t> delay) {
    if (!delay) return rules;
    rules.keep_ready = [this, delay = *delay](std::vector<AdapterId>& adapters) {
      std::map<AdapterId, size_t> before = std::exchange(waited_, {});
      for (const AdapterId id : adapters) waited_[id] = before[id] + 1;
      loading_ = std::erase_if(adapters, [&](AdapterId id) { return waited_[id] <= delay; }) > 0;
      ready_ = adapters;
    };
    return rules;
  }

  // The engine sleeps on an empty plan, and only the loader is sure to wake it.
  void check_stall() {
    RC_ASSERT(loading_);
    RC_ASSERT(std::ranges::count(jobs_, kBaseModel, &Job::adapter) == 0);
    ++coverage_.stalls;
  }

  void check_budgets(std::span<const ScheduledSeq> plan) const {
    size_t tokens = 0;
    size_t outputs = 0;
    std::set<const Sequence*> planned;
    for (const ScheduledSeq& scheduled : plan) {
      const AdapterId adapter = scheduled.sequence->adapter;
      RC_ASSERT(scheduled.length > 0U && planned.insert(scheduled.sequence).second);
      RC_ASSERT(adapter == kBaseModel || std::ranges::count(ready_, adapter) == 1);
      tokens += scheduled.length;
      outputs += scheduled.outputs;
    }
    RC_ASSERT(ready_.size() <= rules_.max_adapters);
    RC_ASSERT(tokens <= capacity_.tokens && outputs <= capacity_.outputs);
    RC_ASSERT(std::ranges::is_sorted(plan, ByTurn(), &ScheduledSeq::sequence));
  }

  void check_blocks() {
    holders_.assign(capacity_.blocks, 0);
    size_t running = 0;
    for (const Job& job : jobs_) {
      size_t held = job.state.size();
      for (const backends::BlockId block : job.block_table) {
        if (block == backends::kNoBlock) continue;
        ++holders_.at(block);
        ++held;
      }
      RC_ASSERT(held <= capacity_.blocks_for(job.tokens.size() + job.most_drafts));
      for (const backends::BlockId block : job.state) ++holders_.at(block);
      for (const backends::Snapshot& snapshot : job.snapshots) {
        for (const backends::BlockId block : snapshot.blocks) ++holders_.at(block);
      }
      RC_ASSERT(job.state.size() == (job.block_table.empty() ? 0 : capacity_.state_blocks));
      RC_ASSERT(job.draft_state.empty());
      // A state may follow any token.
      if (capacity_.state_blocks == 0 || !rules_.reuse_unit) {
        RC_ASSERT(job.reused.value_or(0) % rules_.reuse_unit.value_or(SIZE_MAX) == 0U);
      }
      if (!job.block_table.empty()) ++running;
    }
    RC_ASSERT(std::cmp_equal(std::ranges::count(holders_, 0), scheduler_.free_blocks()));
    RC_ASSERT(running == scheduler_.running() && running <= max_running_);
    if (std::ranges::max(holders_) > 1) ++coverage_.shares;
  }

  size_t groups() const { return capacity_.cache_groups.size(); }

  backends::BlockId block_at(const Sequence& sequence, size_t position, size_t group) const {
    return sequence.block_table.at(position / kBlockTokens * groups() + group);
  }

  uint64_t& slot(const Sequence& sequence, size_t position, size_t group) {
    return cache_.at(block_at(sequence, position, group))[position % kBlockTokens];
  }

  static std::vector<uint64_t> histories(const ScheduledSeq& scheduled) {
    const Sequence& sequence = *scheduled.sequence;
    uint64_t hash = 1 + sequence.cache_namespace[0] + 256 * sequence.cache_namespace[1];
    std::vector<uint64_t> hashes(scheduled.first_position + scheduled.length);
    for (size_t i = 0; i < hashes.size(); ++i) {
      const size_t end = scheduled.end_of_tokens();
      const TokenId token = i < end ? sequence.tokens.at(i) : sequence.drafts.at(i - end);
      hashes[i] = hash = (hash ^ hash >> 29U) * 0x9E37'79B9'7F4A'7C15 + token;
    }
    return hashes;
  }

  void write(const ScheduledSeq& scheduled) {
    const std::vector<uint64_t> hashes = histories(scheduled);
    bool writes_to_shared_block = false;
    for (size_t position = scheduled.first_position; position < hashes.size(); ++position) {
      for (size_t group = 0; group < groups(); ++group) {
        slot(*scheduled.sequence, position, group) = hashes[position] + group;
        writes_to_shared_block |= holders_[block_at(*scheduled.sequence, position, group)] > 1;
      }
    }
    RC_ASSERT(!writes_to_shared_block);
  }

  void store_state(std::span<const backends::BlockId> blocks, uint64_t hash) {
    for (const backends::BlockId block : blocks) cache_.at(block).fill(hash++);
  }

  // A snapshot that had changed since it was taken would show here, when it is used.
  void carry_state(const ScheduledSeq& scheduled) {
    const Sequence& sequence = *scheduled.sequence;
    const std::vector<uint64_t> hashes = histories(scheduled);
    for (size_t i = 0; i < sequence.state.size(); ++i) {
      RC_ASSERT(holders_[sequence.state[i]] == 1);
      if (scheduled.first_position == 0) continue;
      const auto [low, high] = std::ranges::minmax(cache_[sequence.state[i]]);
      RC_ASSERT(low == high && low == hashes[scheduled.first_position - 1] + i);
    }
    size_t done = scheduled.first_position;
    for (const auto& [length, blocks] : sequence.snapshots) {
      RC_ASSERT(length > std::exchange(done, length) || length == scheduled.end_of_tokens());
      RC_ASSERT(length <= hashes.size() && blocks.size() == capacity_.state_blocks);
      for (const backends::BlockId block : blocks) RC_ASSERT(holders_[block] == 1);
      store_state(blocks, hashes[length - 1]);
      ++coverage_.snapshots;
    }
    store_state(sequence.state, hashes.back());
  }

  void count_start(const ScheduledSeq& scheduled) {
    if (block_at(*scheduled.sequence, 0, groups() - 1) == backends::kNoBlock) {
      ++coverage_.resumed_past_window;
    }
    const std::vector<backends::BlockId>& state = scheduled.sequence->state;
    if (state.empty() || scheduled.first_position == 0) return;
    const bool copied =
        std::ranges::count(scheduler_.copies(), state[0], &backends::BlockCopy::to) > 0;
    ++(copied ? coverage_.restored : coverage_.taken_over);
  }

  void read(const ScheduledSeq& scheduled) {
    Sequence& sequence = *scheduled.sequence;
    const std::vector<uint64_t> hashes = histories(scheduled);
    const size_t end = hashes.size();
    for (size_t group = 0; group < groups(); ++group) {
      // Kernels read whole blocks, from the one in which the window starts.
      const graph::Attention op{.window = capacity_.cache_groups[group].window};
      size_t intact = op.first_visible(scheduled.first_position) / kBlockTokens * kBlockTokens;
      while (intact < end && slot(sequence, intact, group) == hashes[intact] + group) ++intact;
      RC_ASSERT(intact == end);
    }
    // Each wanted position gets its logits once, in order, even if it is computed again.
    RC_ASSERT(scheduled.outputs <= scheduled.length);
    RC_ASSERT(end - scheduled.outputs == std::min(end, sequence.first_output));
    const auto drafts = std::span(sequence.drafts).first(scheduled.drafts);
    const size_t taken = std::ranges::find(drafts, 1) - drafts.begin();
    coverage_.drafts_taken += taken;
    coverage_.drafts_refused += scheduled.drafts - taken;
    sequence.first_output += scheduled.outputs - scheduled.drafts + taken;
    // Zeros, as in most of a prompt, so that prompts match what others have decoded.
    sequence.tokens.resize(std::max(sequence.tokens.size(), sequence.first_output + 1));
  }

  // All are right but one, which may lie beyond them.
  static void draft(Job& job) {
    const size_t size = job.tokens.size();
    if (job.first_output + 1 < size || size > job.total) return;
    job.drafts.assign(std::min(job.most_drafts, job.total - size), 0);
    if (size * size % 13 < job.drafts.size()) job.drafts[size * size % 13] = 1;
  }

  backends::Capacity capacity_;
  size_t max_running_;
  SchedulingRules rules_;
  Scheduler scheduler_;
  std::vector<std::array<uint64_t, kBlockTokens>> cache_;
  Coverage& coverage_;
  std::list<Job> jobs_;
  std::vector<int> holders_;  // By block.
  std::map<AdapterId, size_t> waited_;
  std::vector<AdapterId> ready_;
  bool loading_ = false;
};

// Prompts part ways anywhere in a block, and may then go on alike.
Job pick_job(size_t longest, size_t adapters) {
  const size_t total = pick(1, longest);
  std::vector<TokenId> prompt(one_in(2) ? total - pick(0, total / 8) : pick(1, total));
  for (size_t forks = pick(0, 2); forks > 0; --forks) ++prompt[pick(0, prompt.size() - 1)];
  Job job = job_of(std::move(prompt), total, pick(0, adapters));
  job.cache_namespace[0] = one_in(6) ? 1 : 0;
  if (one_in(4)) job.priority = pick_from<int64_t>({-1, 1});
  if (job.priority == 0 && one_in(2)) job.request = pick(1, 2);
  if (one_in(5)) job.first_output = 0;
  if (one_in(3)) job.most_drafts = pick(1, 9);
  return job;
}

Coverage simulate(int cases, const std::vector<std::optional<size_t>>& units, size_t adapters,
                  bool recurrent = false, bool windows = false) {
  Coverage coverage;
  test::check_property(cases, [&] {
    const size_t tokens = pick(1, one_in(4) ? 4 : 200);
    backends::Capacity capacity{tokens, pick(1, tokens), pick(1, 8)};
    const size_t longest = capacity.blocks * kBlockTokens;
    if (windows) {
      if (one_in(4)) capacity.cache_groups.clear();
      for (size_t count = pick(1, 3); count > 0; --count) {
        capacity.cache_groups.push_back(
            {one_in(3) ? pick_from<size_t>({1, 64, 65}) : pick(1, 150)});
      }
      capacity.blocks = capacity.blocks_for(longest) + (one_in(2) ? 0 : pick(0, 12));
    }
    if (recurrent) {
      capacity.state_blocks = pick(1, 3);
      capacity.blocks += capacity.state_blocks * pick(1, 5);
    }
    Simulation simulation(capacity, pick(1, 6), {pick_from(units), pick(1, 2)},
                          adapters > 0 ? std::optional(pick(0, 4)) : std::nullopt, coverage);
    for (size_t arrivals = pick(1, 12); arrivals > 0; --arrivals) {
      simulation.add(pick_job(longest, adapters));
      for (size_t steps = one_in(2) ? 0 : pick(0, 30); steps > 0; --steps) simulation.step();
      const size_t size = simulation.jobs().size();
      if (size > 0 && one_in(5)) simulation.cancel(pick(0, size - 1));
      if (one_in(12)) simulation.fail_step();
      if (one_in(20)) simulation.scheduler().forget_prefixes();
    }
    simulation.finish();
  });
  return coverage;
}

TEST(Scheduler, FinishesEverySequenceWithinItsBudgetsAndConservesBlocks) {
  const Coverage coverage = simulate(200, {std::nullopt}, 0);
  EXPECT_GT(coverage.preemptions, 30) << "the cases must put the cache under pressure";
  EXPECT_EQ(coverage.shares + coverage.copies, 0);
}

TEST(PrefixCache, EverySequenceReadsWhatItWouldHaveComputed) {
  const Coverage coverage = simulate(500, {1, 16, 64, 128}, 0);
  EXPECT_GT(coverage.preemptions, 50);
  EXPECT_GT(coverage.shares, 50);
  EXPECT_GT(coverage.copies, 50);
  EXPECT_GT(std::min(coverage.drafts_taken, coverage.drafts_refused), 1000);
}

TEST(RecurrentState, EverySequenceStartsFromExactlyTheStateOfItsTokens) {
  const Coverage coverage = simulate(600, {std::nullopt, 1, 1, 16, 16, 64, 128}, 0, true);
  EXPECT_GT(coverage.preemptions, 30);
  EXPECT_GT(coverage.shares, 50);
  EXPECT_GT(coverage.snapshots, 500);
  EXPECT_GT(coverage.restored, 100);
  EXPECT_GT(coverage.taken_over, 30);
  EXPECT_GT(coverage.failed_snapshots, 10);
  EXPECT_GT(std::min(coverage.drafts_taken, coverage.drafts_refused), 1000);
}

TEST(CacheGroups, EverySequenceFindsItsWindowsAndHoldsLittleMore) {
  for (const bool recurrent : {false, true}) {
    const Coverage coverage = simulate(1000, {std::nullopt, 1, 16, 64, 128}, 0, recurrent, true);
    EXPECT_GT(coverage.preemptions, 30);
    EXPECT_GT(coverage.shares, 50);
    EXPECT_GT(coverage.copies, 50);
    EXPECT_GT(coverage.resumed_past_window, 30);
    EXPECT_GT(std::min(coverage.drafts_taken, coverage.drafts_refused), 1000);
  }
}

TEST(AdapterTurns, AStepHasOnlyAFewAdaptersAndAllAreReady) {
  const Coverage coverage = simulate(300, {std::nullopt, 1, 16, 128}, 3);
  EXPECT_GT(coverage.preemptions, 20);
  EXPECT_GT(coverage.stalls, 50);
}

TEST(AdapterTurns, NobodyStarvesUnderAStreamOfArrivalsForOthers) {
  constexpr AdapterId kRare = 9;
  constexpr size_t kLength = 6;
  constexpr size_t kBefore = 5;
  constexpr size_t kDelay = 3;
  Coverage coverage;
  test::check_property(100, [&] {
    const size_t places = pick(1, 3);
    Simulation simulation({64, 64, 64}, pick(1, 32), {16, places}, pick(0, kDelay), coverage);
    size_t arrivals = 0;  // They overlap, so no place falls free by itself.
    const auto arrive_and_step = [&] {
      simulation.add(job_of({1, 2}, kLength, ++arrivals % (places + 1)));
      simulation.step();
    };
    for (size_t steps = 0; steps < kBefore; ++steps) arrive_and_step();
    simulation.add(job_of({1, 2}, kLength, kRare));
    // At worst it and those before it are loaded and run one at a time, behind one that passed.
    for (size_t steps = 0; steps < (kBefore + 1) * (2 * kLength + kDelay); ++steps)
      arrive_and_step();
    RC_ASSERT(std::ranges::count(simulation.jobs(), kRare, &Job::adapter) == 0);
  });
}

}  // namespace
}  // namespace isoline::engine
