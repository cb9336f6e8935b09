#include "engine/batch.h"

#include <algorithm>

namespace isoline::engine {

namespace {

std::optional<Update> update_from(Work& work, Work::Reading reading) {
  if (reading.failure) return Update{.finish = std::move(reading.failure)};
  return work.advance(std::move(reading));
}

}  // namespace

Batch::Batch(Jobs& jobs, const AdapterFeed& adapters, ThreadPool& pool,
             std::function<void()> on_deferred)
    : jobs_(jobs),
      adapters_(adapters),
      pool_(pool),
      samplers_(pool.size(), Sampler(backends::cpu::select_kernels())),
      slow_reader_(std::move(on_deferred)) {}

void Batch::assign(std::span<const Slice> plan, std::span<const backends::BlockCopy> copies) {
  slices_.assign(plan.begin(), plan.end());
  std::ranges::sort(slices_, {}, [](const Slice& slice) {
    return std::pair(slice.sequence->adapter, slice.sequence->turn());
  });
  step_.clear();
  outputs_.clear();
  step_.copies.assign(copies.begin(), copies.end());
  for (const Slice& slice : slices_) add(slice);
}

void Batch::add(const Slice& slice) {
  const Sequence& sequence = *slice.sequence;
  const size_t end = slice.end_of_tokens();
  const auto drafts = std::span(sequence.drafts).first(slice.drafts);
  for (size_t position = end + slice.drafts - slice.outputs, row = step_.outputs.size();
       position < end; ++position) {
    outputs_.push_back({slice.sequence, position, row++});
  }
  if (slice.drafts > 0) outputs_.back().drafts = drafts;

  std::vector<TokenId> tokens(&sequence.tokens[slice.first_position], sequence.tokens.data() + end);
  tokens.insert(tokens.end(), drafts.begin(), drafts.end());
  backends::Chunk& chunk = step_.add(tokens, slice.first_position, sequence.blocks, slice.outputs,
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
        const Work& work = *jobs_.at(output.sequence).work;
        output.reading = work.read(output.position, rows.row(output.row), samplers_[thread]);
      } else {
        output.reading.failure = {
            Finish::Reason::kError,
            fmt::format("the model's logits at position {} are not finite", output.position)};
      }
    });
    for (auto& [sequence, position, row, drafts, reading] : std::exchange(outputs_, {})) {
      Job& job = jobs_.at(sequence);
      if (job.ended) continue;  // It failed at an earlier position of this step.
      if (reading.is_slow) {
        job.deferred = true;
        slow_reader_.add(job.work, rows.row(row));
        continue;
      }
      std::optional<Update> update = update_from(*job.work, std::move(reading));
      if (!update) continue;
      if (!update->finish && !drafts.empty() && update->token == drafts.front()) {
        outputs_.push_back({sequence, position + 1, row + 1, drafts.subspan(1)});
      }
      post(sequence, *std::move(update));
    }
  }
}

void Batch::read_deferred(const Post& post) {
  for (auto& [work, reading] : slow_reader_.take_results()) {
    const auto job = jobs_.find(&work->sequence());
    if (job == jobs_.end()) continue;
    job->second.deferred = false;
    post(job->first, *update_from(*work, std::move(reading)));
  }
}

std::vector<Ask> Batch::asks() const {
  std::vector<Ask> asks;
  size_t row = 0;
  for (const Slice& slice : slices_) {
    const Job& job = jobs_.at(slice.sequence);
    const bool goes_on = !job.ended && !job.deferred && slice.outputs > 0;
    asks.push_back({job.work.get(), slice, row, goes_on ? job.work->room_for_drafts() : 0});
    row += slice.length;
  }
  return asks;
}

}  // namespace isoline::engine
