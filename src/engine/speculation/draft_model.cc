#include <unordered_map>

#include "engine/scheduling/scheduler.h"
#include "engine/speculation/draft_network.h"

namespace isoline::engine {
namespace {

backends::Capacity capacity_of_draft(const loading::Executor& executor) {
  const loading::DraftSource& draft = *executor.source().draft;
  backends::BackendOptions options = draft_options(draft, executor.plan().capacity);
  options.capacity.state_blocks =
      executor.placement().device->footprint(draft.graph, options).state_blocks;
  return options.capacity;
}

SchedulingRules rules_of_draft(const loading::Options& options) {
  if (!options.enable_prefix_caching) return {};
  return {.reuse_unit = options.block_size};
}

// A smaller model with a scheduler of its own. It follows each sequence with a *shadow*, which
// catches up only when drafts are wanted, and knows nothing of adapters or encoder inputs.
class DraftModel final : public DraftNetwork {
 public:
  explicit DraftModel(loading::Executor& executor)
      : DraftNetwork(executor),
        capacity_(capacity_of_draft(executor)),
        scheduler_(capacity_, executor.options().max_num_seqs, rules_of_draft(executor.options())) {
  }

  void draft(const backends::Step& /*step*/, std::span<const DraftRequest> requests) override {
    std::unordered_map<const Sequence*, const DraftRequest*> asked;  // By shadow.
    for (const DraftRequest& request : requests) {
      if (request.drafts > 0 && fits(request)) asked[&catch_up(request)] = &request;
    }
    if (asked.empty()) return;

    const std::span<const ScheduledSeq> plan = scheduler_.plan();
    const auto is_ready = [&](const ScheduledSeq& scheduled) {
      return asked.contains(scheduled.sequence) &&
             scheduled.end_of_tokens() == scheduled.sequence->tokens.size();
    };
    step_.clear();
    step_.copies.assign(scheduler_.copies().begin(), scheduler_.copies().end());
    for (const ScheduledSeq& scheduled : plan) {
      const Sequence& shadow = *scheduled.sequence;
      backends::Chunk& chunk =
          step_.add(std::span(shadow.tokens)
                        .subspan(scheduled.first_position, scheduled.length - scheduled.drafts),
                    scheduled.first_position, shadow.block_table, is_ready(scheduled) ? 1 : 0);
      chunk.state = shadow.state;
      chunk.snapshots = shadow.snapshots;
    }
    step_.own_arrays();
    scheduler_.commit();

    std::vector<Line> lines;
    for (const ScheduledSeq& scheduled : plan) {
      if (!is_ready(scheduled)) continue;
      const Sequence& shadow = *scheduled.sequence;
      lines.push_back({asked[&shadow]->work, scheduled.drafts + 1, shadow.tokens.size(),
                       shadow.block_table, shadow.draft_state});
    }
    try {
      draft_from_step(std::move(lines));
    } catch (...) {
      scheduler_.forget_prefixes();
      throw;
    }
    scheduler_.settle_drafts();
  }

  void forget(const Sequence& sequence) override {
    if (auto shadow = shadows_.extract(&sequence)) scheduler_.remove(shadow.mapped());
  }

 private:
  bool fits(const DraftRequest& request) const {
    const size_t length = request.sequence().tokens.size() + request.drafts;
    return length <= executor_.source().draft->max_positions &&
           capacity_.blocks_for(length) <= capacity_.blocks;
  }

  Sequence& catch_up(const DraftRequest& request) {
    const Sequence& sequence = request.sequence();
    const auto [entry, is_new] =
        shadows_.try_emplace(&sequence, Sequence{.cache_namespace = sequence.cache_namespace});
    Sequence& shadow = entry->second;
    shadow.tokens.insert(shadow.tokens.end(), sequence.tokens.begin() + std::ssize(shadow.tokens),
                         sequence.tokens.end());
    shadow.first_output = shadow.tokens.size() - 1;
    shadow.drafts.resize(request.drafts - 1);  // Only to reserve their room. The last is never run.
    if (is_new) scheduler_.add(shadow);
    return shadow;
  }

  backends::Capacity capacity_;
  Scheduler scheduler_;
  std::unordered_map<const Sequence*, Sequence> shadows_;
};

}  // namespace

std::unique_ptr<Drafter> make_draft_model(loading::Executor& executor) {
  return std::make_unique<DraftModel>(executor);
}

}  // namespace isoline::engine
