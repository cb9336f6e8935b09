#include "engine/loading/follower.h"

#include <csignal>

#include "backends/sharded/worker_group.h"
#include "collective/world.h"
#include "engine/loading/setup.h"
#include "graph/select_early.h"

namespace isoline::engine {
namespace {

void serve(Options options, Ranks& ranks) {
  using backends::sharded::WorkerGroup;
  // A draft model need be on the leader's machine alone.
  if (options.speculates_by(SpeculationOptions::Method::kDraftModel)) options.speculation = {};
  const ShardPlacement& placement = ranks.placement();
  const ModelSource source = open_if_it_fits(options, placement);
  const MemoryPlan plan = plan_memory(source, options, ranks);
  // A launcher signals all ranks, and the leader may have requests to finish first.
  for (const int signal : {SIGINT, SIGTERM}) std::signal(signal, SIG_IGN);

  const WorkerGroup language(graph::select_early(source.model.graph),
                             ranks.team(placement.layout, planned_options(source, options, plan)));
  if (!source.model.tower || placement.tower_layout().ranks() == 1) return;
  const WorkerGroup tower(
      graph::select_early(source.model.tower->graph),
      ranks.team(placement.tower_layout(), tower_options(source, options, plan.tower)));
}

}  // namespace

bool is_follower() {
  const std::optional<collective::Launch> launch = collective::find_launch();
  return launch && launch->rank > 0;
}

int follow(const Options& options) {
  Ranks ranks(options);
  try {
    serve(options, ranks);
  } catch (const std::exception& error) {
    ranks.group().abort(
        fmt::format("rank {} failed: {}", ranks.placement().ranks.first, error.what()));
  }
  ranks.group().throw_if_failed();
  return 0;
}

}  // namespace isoline::engine
