#include "engine/batch.h"

#include <algorithm>

namespace isoline::engine {

namespace {

std::optional<Update> update_from(RequestState& work, RequestState::SampleResult result) {
  if (result.failure) return Update{.finish = std::move(result.failure)};
  return work.advance(std::move(result));
}

}  // namespace

Batch::Batch(Jobs& jobs, const AdapterFeed& adapters, ThreadPool& pool,
             std::function<void()> on_deferred)
    : jobs_(jobs),
      adapters_(adapters),
      pool_(pool),
      samplers_(pool.size(), Sampler(backends::cpu::select_kernels())),
      slow_reader_(std::move(on_deferred)) {}

void Batch::assign(std::span<const ScheduledSeq> plan,
                   std::span<const backends::BlockCopy> copies) {
  scheduled_.assign(plan.begin(), plan.end());
  std::ranges::sort(scheduled_, {}, [](const ScheduledSeq& scheduled) {
    return std::pair(scheduled.sequence->adapter, scheduled.sequence->turn());
  });
  step_.clear();
  outputs_.clear();
  step_.copies.assign(copies.begin(), copies.end());
  for (const ScheduledSeq& scheduled : scheduled_) add(scheduled);
}

void Batch::add(const ScheduledSeq& scheduled) {
  const Sequence& sequence = *scheduled.sequence;
  const size_t end = scheduled.end_of_tokens();
  const auto drafts = std::span(sequence.drafts).first(scheduled.drafts);
  for (size_t position = end + scheduled.drafts - scheduled.outputs, row = step_.outputs.size();
       position < end; ++position) {
    outputs_.push_back({scheduled.sequence, position, row++});
  }
  if (scheduled.drafts > 0) outputs_.back().drafts = drafts;

  std::vector<TokenId> tokens(&sequence.tokens[scheduled.first_position],
                              sequence.tokens.data() + end);
  tokens.insert(tokens.end(), drafts.begin(), drafts.end());
  backends::Chunk& chunk =
      step_.add(tokens, scheduled.first_position, sequence.block_table, scheduled.outputs,
                adapters_.weights_of(sequence).language.get());
  chunk.state = sequence.state;
  chunk.snapshots = sequence.snapshots;
}

// The row of a draft is read only once the row before it has chosen that token, so each token is
// chosen just as it would be in a step of its own.
void Batch::read_rows(const MatrixView& rows, const Post& post) {
  // A deferred position may have been computed again, as after a preemption.
  std::erase_if(outputs_, [&](const Output& output) { return jobs_.at(output.sequence).deferred; });
  while (!outputs_.empty()) {
    pool_.for_each(outputs_.size(), [&](size_t index, size_t thread) {
      Output& output = outputs_[index];
      if (samplers_[thread].accepts(rows.row(output.row))) {
        const RequestState& work = *jobs_.at(output.sequence).work;
        output.result = work.read(output.position, rows.row(output.row), samplers_[thread]);
      } else {
        output.result.failure = {
            Finish::Reason::kError,
            fmt::format("the model's logits at position {} are not finite", output.position)};
      }
    });
    for (auto& [sequence, position, row, drafts, result] : std::exchange(outputs_, {})) {
      Job& job = jobs_.at(sequence);
      if (job.ended) continue;  // It failed at an earlier position of this step.
      if (result.is_slow) {
        job.deferred = true;
        slow_reader_.add(job.work, rows.row(row));
        continue;
      }
      std::optional<Update> update = update_from(*job.work, std::move(result));
      if (!update) continue;
      if (!update->finish && !drafts.empty() && update->token == drafts.front()) {
        outputs_.push_back({sequence, position + 1, row + 1, drafts.subspan(1)});
      }
      post(sequence, *std::move(update));
    }
  }
}

void Batch::read_deferred(const Post& post) {
  for (auto& [work, result] : slow_reader_.take_results()) {
    const auto job = jobs_.find(&work->sequence());
    if (job == jobs_.end()) continue;
    job->second.deferred = false;
    post(job->first, *update_from(*work, std::move(result)));
  }
}

std::vector<DraftRequest> Batch::requests() const {
  std::vector<DraftRequest> requests;
  size_t row = 0;
  for (const ScheduledSeq& scheduled : scheduled_) {
    const Job& job = jobs_.at(scheduled.sequence);
    const bool goes_on = !job.ended && !job.deferred && scheduled.outputs > 0;
    requests.push_back({job.work.get(), scheduled, row, goes_on ? job.work->room_for_drafts() : 0});
    row += scheduled.length;
  }
  return requests;
}

}  // namespace isoline::engine
