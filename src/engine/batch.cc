#include "engine/batch.h"

#include <algorithm>

namespace isoline::engine {

Batch::Batch(Jobs& jobs, std::span<const ScheduledSeq> plan,
             std::span<const backends::BlockCopy> copies, const AdapterFeed& adapters)
    : jobs_(jobs), scheduled_(plan.begin(), plan.end()) {
  std::ranges::sort(scheduled_, {}, [](const ScheduledSeq& scheduled) {
    return std::pair(scheduled.sequence->adapter, scheduled.sequence->turn());
  });
  step_.copies.assign(copies.begin(), copies.end());
  for (const ScheduledSeq& scheduled : scheduled_) {
    states_.push_back(jobs_.at(scheduled.sequence).work);
    add(scheduled, adapters.weights_of(*scheduled.sequence));
    if (const auto features = states_.back()->features(); !features.empty()) {
      std::ranges::copy(features.subspan(scheduled.first_position, scheduled.length),
                        std::back_inserter(step_.features));
    }
  }
  step_.own_arrays();
}

void Batch::add(const ScheduledSeq& scheduled, const loading::AdapterWeights& adapter) {
  const Sequence& sequence = *scheduled.sequence;
  const size_t first = scheduled.first_position;
  const size_t end = scheduled.end_of_tokens();
  const auto drafts = std::span(sequence.drafts).first(scheduled.drafts);
  for (size_t position = end + scheduled.drafts - scheduled.outputs, row = step_.outputs.size();
       position < end; ++position) {
    outputs_.push_back({scheduled.sequence, position, row++});
  }
  if (scheduled.drafts > 0) outputs_.back().drafts = drafts;

  const TokenId* known = sequence.tokens.data();
  std::vector<TokenId> tokens(known + first, known + std::min(end, sequence.tokens.size()));
  if (end > sequence.tokens.size()) {
    step_.pending.push_back({step_.tokens.size() + tokens.size(), sequence.pending_sample.value()});
    tokens.push_back(0);
  }
  tokens.insert(tokens.end(), drafts.begin(), drafts.end());
  backends::Chunk& chunk =
      step_.add(tokens, first, sequence.block_table, scheduled.outputs, adapter.language.get());
  chunk.state = sequence.state;
  chunk.snapshots = sequence.snapshots;
  if (adapter.language) step_.owned.push_back(adapter.language);
}

bool Batch::has_drafts() const {
  return std::ranges::any_of(scheduled_, [](const ScheduledSeq& each) { return each.drafts > 0; });
}

Job* Batch::find_live(Sequence* sequence) const {
  const auto found = jobs_.find(sequence);
  return found != jobs_.end() && !found->second.ended ? &found->second : nullptr;
}

void Batch::request_samples(backends::Runner& runner, ThreadPool& pool) {
  // A deferred position may have been computed again, as after a preemption.
  std::erase_if(outputs_, [&](const Output& output) {
    const Job* job = find_live(output.sequence);
    return job == nullptr || job->deferred;
  });
  pool.for_each(outputs_.size(), [&](size_t i, size_t /*thread*/) {
    Output& output = outputs_[i];
    output.plan = jobs_.at(output.sequence).work->plan(output.position, /*is_hurried=*/true);
  });
  std::vector<backends::SampleSpec> specs;
  for (Output& output : outputs_) {
    output.sequence->awaits_samples = true;
    if (output.plan.goes_on) output.sequence->pending_sample = specs.size();
    specs.emplace_back(std::move(output.plan.spec)).row = output.row;
  }
  runner.sample(std::move(specs));
}

// The row of a draft is sampled only once the row before it has chosen that token, so each token is
// chosen just as it would be in a step of its own.
void Batch::read_samples(backends::Runner& runner, ThreadPool& pool, SlowReader& slow_reader,
                         const Post& post) {
  while (true) {
    std::vector<backends::Sample> samples = runner.collect();
    for (size_t i = 0; Output & output : std::exchange(outputs_, {})) {
      backends::Sample& sample = samples[i++];
      output.sequence->awaits_samples = false;
      output.sequence->pending_sample.reset();
      Job* job = find_live(output.sequence);
      if (job == nullptr) continue;
      std::optional<Update> update = update_from(*job, output, std::move(sample), slow_reader);
      if (!update) continue;
      const std::span<const TokenId> drafts = output.drafts;
      if (!update->finish && !drafts.empty() && update->token == drafts.front()) {
        outputs_.push_back(
            {output.sequence, output.position + 1, output.row + 1, drafts.subspan(1)});
      }
      post(output.sequence, *std::move(update));
    }
    if (outputs_.empty()) return;
    request_samples(runner, pool);
  }
}

std::optional<Update> Batch::update_from(Job& job, Output& output, backends::Sample sample,
                                         SlowReader& slow_reader) {
  if (!sample.is_finite) {
    ++not_finite_;
    output.plan.failure = {
        Finish::Reason::kError,
        fmt::format("the model's logits at position {} are not finite", output.position)};
  }
  if (output.plan.failure) return Update{.finish = std::move(output.plan.failure)};
  if (!output.plan.is_slow) return job.work->advance(std::move(sample));
  job.deferred = true;
  slow_reader.add(job.work, std::move(sample.row));
  return std::nullopt;
}

std::vector<DraftRequest> Batch::draft_requests() const {
  std::vector<DraftRequest> requests;
  size_t row = 0;
  for (const ScheduledSeq& scheduled : scheduled_) {
    if (const auto found = jobs_.find(scheduled.sequence); found != jobs_.end()) {
      const Job& job = found->second;
      const bool goes_on = !job.ended && !job.deferred && scheduled.outputs > 0;
      requests.push_back(
          {job.work.get(), scheduled, row, goes_on ? job.work->room_for_drafts() : 0});
    }
    row += scheduled.length;
  }
  return requests;
}

}  // namespace isoline::engine
