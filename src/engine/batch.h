#pragma once

#include <functional>

#include "engine/adapters/adapter_feed.h"
#include "engine/job.h"
#include "engine/slow_reader.h"
#include "engine/speculation/drafter.h"

namespace isoline::engine {

// Turns the scheduler's plan into a backend's step, and that step's rows into updates.
class Batch {
 public:
  // Takes an update, and marks its job as ended if it is the last.
  using Post = std::function<void(Sequence*, Update)>;

  // `on_deferred` is called, from any thread, when `read_deferred` has something to post.
  Batch(Jobs& jobs, const AdapterFeed& adapters, ThreadPool& pool,
        std::function<void()> on_deferred);

  void assign(std::span<const ScheduledSeq> plan, std::span<const backends::BlockCopy> copies);
  std::span<const ScheduledSeq> all_scheduled() const {
    return scheduled_;
  }  // In the order of the step's chunks.
  backends::Step& step() { return step_; }

  void read_rows(const MatrixView& rows, const Post& post);
  // After that: how many drafts each sequence has room for.
  std::vector<DraftRequest> requests() const;
  // Between steps: takes the rows that were too slow to read within theirs.
  void read_deferred(const Post& post);

 private:
  struct Output {
    Sequence* sequence;
    size_t position;
    size_t row;
    std::span<const TokenId> drafts;  // The next rows are theirs.
    RequestState::SampleResult result;
  };

  void add(const ScheduledSeq& scheduled);

  Jobs& jobs_;
  const AdapterFeed& adapters_;
  ThreadPool& pool_;
  std::vector<Sampler> samplers_;  // By thread.
  std::vector<ScheduledSeq> scheduled_;
  backends::Step step_;
  std::vector<Output> outputs_;
  SlowReader slow_reader_;
};

}  // namespace isoline::engine
