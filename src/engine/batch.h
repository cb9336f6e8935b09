#pragma once

#include <functional>

#include "engine/adapters/adapter_feed.h"
#include "engine/job.h"
#include "engine/slow_reader.h"
#include "engine/speculation/drafter.h"

namespace isoline::engine {

// One step, from the scheduler's plan to the updates that its samples give. Its jobs may end, or be
// cancelled, while it runs.
class Batch {
 public:
  // Takes an update, and marks its job as ended if it is the last.
  using Post = std::function<void(Sequence*, Update)>;

  Batch(Jobs& jobs, std::span<const ScheduledSeq> plan, std::span<const backends::BlockCopy> copies,
        const AdapterFeed& adapters);

  // In the order of the step's chunks.
  std::span<const ScheduledSeq> scheduled() const { return scheduled_; }
  backends::Step& step() { return step_; }
  bool has_drafts() const;

  // Once the step has been submitted, and the one before it read.
  void request_samples(backends::Runner& runner, ThreadPool& pool);
  // Waits for the samples. Rows whose masks are slow go to `slow_reader`.
  void read_samples(backends::Runner& runner, ThreadPool& pool, SlowReader& slow_reader,
                    const Post& post);
  size_t not_finite() const { return not_finite_; }  // Of those rows.
  // After that: how many drafts each sequence has room for.
  std::vector<DraftRequest> draft_requests() const;

 private:
  struct Output {
    Sequence* sequence;
    size_t position;
    size_t row;
    std::span<const TokenId> drafts;  // The next rows are theirs.
    RequestState::SamplePlan plan;
  };

  void add(const ScheduledSeq& scheduled, const loading::AdapterWeights& adapter);
  Job* find_live(Sequence* sequence) const;
  std::optional<Update> update_from(Job& job, Output& output, backends::Sample sample,
                                    SlowReader& slow_reader);

  Jobs& jobs_;
  std::vector<ScheduledSeq> scheduled_;
  std::vector<std::shared_ptr<RequestState>> states_;  // They keep those sequences in place.
  backends::Step step_;
  std::vector<Output> outputs_;
  size_t not_finite_ = 0;
};

}  // namespace isoline::engine
