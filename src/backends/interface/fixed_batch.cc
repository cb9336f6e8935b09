#include "backends/interface/fixed_batch.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "base/error.h"

namespace isoline::backends {

void FixedBatch::check_fits(const Capacity& capacity, size_t sequences, size_t max_length) {
  const size_t blocks = capacity.blocks_for(max_length);
  if (sequences * blocks > capacity.blocks) {
    fail("{} sequences of {} tokens need a cache of {} tokens, and it holds {}", sequences,
         max_length, ceil_div(sequences * blocks, capacity.cache_groups.size()) * kBlockTokens,
         capacity.cached_tokens());
  }
}

FixedBatch::FixedBatch(Backend& backend, const Capacity& capacity, size_t sequences,
                       size_t max_length)
    : backend_(backend), capacity_(capacity), max_length_(max_length) {
  check_fits(capacity, sequences, max_length);
  const size_t groups = capacity.cache_groups.size();
  size_t next = 0;
  for (size_t i = 0; i < sequences; ++i) {
    std::vector<BlockId>& table = blocks_.emplace_back(capacity.table_size(max_length));
    for (size_t group = 0; group < groups; ++group) {
      // A window goes round and round its blocks.
      const size_t count = capacity.blocks_for(max_length, capacity.cache_groups[group]);
      for (size_t entry = group; entry < table.size(); entry += groups) {
        table[entry] = static_cast<BlockId>(next + entry / groups % count);
      }
      next += count;
    }
    for (size_t j = 0; j < capacity.state_blocks; ++j)
      table.push_back(static_cast<BlockId>(next++));
  }
}

void FixedBatch::append(std::span<const std::vector<TokenId>> tokens, Wanted wanted,
                        const Hooks& hooks) {
  const size_t count = tokens.front().size();
  if (length_ + count > max_length_) fail("a sequence has outgrown its {} tokens", max_length_);
  const size_t first_output = wanted == Wanted::kAll ? 0 : count - 1;
  step_.clear();
  outputs_.clear();
  for (size_t sequence = 0; sequence < size(); ++sequence) {
    for (size_t done = 0; done < count;) {
      if (step_.tokens.size() == capacity_.tokens || outputs_.size() == capacity_.outputs) {
        run_step(hooks);
      }
      const size_t output = std::max(done, first_output);
      const size_t end = std::min({count, done + capacity_.tokens - step_.tokens.size(),
                                   output + capacity_.outputs - outputs_.size()});
      Chunk& chunk = step_.add(std::span(tokens[sequence]).subspan(done, end - done),
                               length_ + done, blocks_[sequence], end - std::min(end, output));
      chunk.state = chunk.block_table.last(capacity_.state_blocks);
      if (!adapters_.empty()) chunk.adapter = adapters_[sequence * adapters_.size() / size()];
      for (size_t i = output; i < end; ++i) outputs_.emplace_back(sequence, length_ + i);
      done = end;
    }
  }
  if (!step_.tokens.empty()) run_step(hooks);
  length_ += count;
}

void FixedBatch::finish() {
  if (std::exchange(is_running_, false)) backend_.runner()->collect();
}

void FixedBatch::run_step(const Hooks& hooks) {
  step_.bucket = hooks.bucket;
  Observer observer;
  if (hooks.on_trace) observer = [&](const Trace& trace) { hooks.on_trace(trace, step_); };
  if (Runner* runner = backend_.runner(); runner != nullptr && !observer && !hooks.on_logits) {
    // As when serving: tokens leave the device, and rows of logits do not.
    std::vector<SampleSpec> specs;
    for (size_t row = 0; row < outputs_.size(); ++row) specs.push_back({.row = row, .top_k = 1});
    runner->submit(step_);
    finish();
    runner->sample(std::move(specs));
    is_running_ = true;
    if (!hooks.runs_ahead) finish();
  } else {
    const MatrixView logits =
        hooks.only_watches ? backend_.run_watched(step_, observer) : backend_.run(step_, observer);
    for (size_t row = 0; row < outputs_.size() && hooks.on_logits; ++row) {
      hooks.on_logits(outputs_[row].first, outputs_[row].second, logits.row(row));
    }
  }
  step_.clear();
  outputs_.clear();
}

}  // namespace isoline::backends
