#include "engine/loading/follower.h"

#include <csignal>

#include "backends/sharded/crew.h"
#include "collective/world.h"
#include "engine/loading/groundwork.h"
#include "graph/select_early.h"

namespace isoline::engine {
namespace {

void obey(Options options, Ranks& ranks) {
  using backends::sharded::Crew;
  // A draft model need be on the leader's machine alone.
  if (options.speculates_by(SpeculationOptions::Method::kDraftModel)) options.speculation = {};
  const Portion& portion = ranks.portion();
  const ModelSource source = open_if_it_fits(options, portion);
  const MemoryPlan plan = plan_memory(source, options, ranks);
  // A launcher signals all ranks, and the leader may have requests to finish first.
  for (const int signal : {SIGINT, SIGTERM}) std::signal(signal, SIG_IGN);

  const Crew language(graph::select_early(source.model.graph),
                      ranks.team(portion.layout, planned_spec(source, options, plan)));
  if (!source.model.tower || portion.tower_layout().ranks() == 1) return;
  const Crew tower(
      graph::select_early(source.model.tower->graph),
      ranks.team(portion.tower_layout(), BackendSpec::tower(source, options, plan.tower)));
}

}  // namespace

bool is_follower() {
  const std::optional<collective::Launch> launch = collective::find_launch();
  return launch && launch->rank > 0;
}

int follow(const Options& options) {
  Ranks ranks(options);
  try {
    obey(options, ranks);
  } catch (const std::exception& error) {
    ranks.group().abort(
        fmt::format("rank {} failed: {}", ranks.portion().ranks.first, error.what()));
  }
  ranks.group().throw_if_failed();
  return 0;
}

}  // namespace isoline::engine
