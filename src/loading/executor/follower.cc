#include "loading/executor/follower.h"

#include "backends/sharded/worker_group.h"
#include "collective/world.h"
#include "graph/select_early.h"
#include "loading/executor/setup.h"

namespace isoline::loading {
namespace {

void serve(Options options, Ranks& ranks, const std::function<void()>& on_joined) {
  using backends::sharded::WorkerGroup;
  // A draft model need be on the leader's machine alone.
  if (options.speculates_by(SpeculationOptions::Method::kDraftModel)) options.speculation = {};
  const ShardPlacement& placement = ranks.placement();
  const ModelSource source = open_if_it_fits(options, placement);
  const MemoryPlan plan = plan_memory(source, options, ranks);
  on_joined();

  const WorkerGroup language(graph::select_early(source.model.graph),
                             ranks.team(placement.layout, planned_options(source, options, plan)));
  if (!source.model.encoder || placement.encoder_layout().ranks() == 1) return;
  const WorkerGroup encoder(
      graph::select_early(source.model.encoder->graph),
      ranks.team(placement.encoder_layout(), encoder_options(source, options, plan.encoder)));
}

}  // namespace

bool is_follower() {
  const std::optional<collective::Launch> launch = collective::find_launch();
  return launch && launch->rank > 0;
}

int follow(const Options& options, const std::function<void()>& on_joined) {
  Ranks ranks(options);
  try {
    serve(options, ranks, on_joined);
  } catch (const std::exception& error) {
    ranks.group().abort(
        fmt::format("rank {} failed: {}", ranks.placement().ranks.first, error.what()));
  }
  ranks.group().throw_if_failed();
  return 0;
}

}  // namespace isoline::loading
