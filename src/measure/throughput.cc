#include "measure/throughput.h"

#include <fmt/core.h>

#include <cmath>
#include <set>

#include "backends/interface/fixed_batch.h"
#include "backends/interface/patch_step.h"
#include "base/random.h"
#include "base/stopwatch.h"
#include "base/strings.h"

namespace isoline::measure {
namespace {

using backends::FixedBatch;

void append_random(FixedBatch& batch, size_t count, size_t vocabulary_size,
                   const FixedBatch::Hooks& hooks) {
  std::vector<std::vector<TokenId>> tokens(batch.size());
  for (size_t sequence = 0; sequence < tokens.size(); ++sequence) {
    const RandomStream random(sequence);
    for (size_t i = 0; i < count; ++i) {
      tokens[sequence].push_back(
          static_cast<TokenId>(random.bits(batch.length() + i) % vocabulary_size));
    }
  }
  batch.append(tokens, FixedBatch::Wanted::kLast, hooks);
}

size_t count_distinct_experts(const Matrix& routes) {
  std::set<float> experts;
  for (size_t row = 0; row < routes.rows(); ++row) {
    for (const float expert : routes.row(row).first(routes.columns() / 2)) experts.insert(expert);
  }
  return experts.size();
}

// Charges the time since the last group ended to the one that just has.
class Profiler {
 public:
  void record(const graph::Group& group) {
    const double seconds = since_last_.seconds();
    const graph::Node& node = group.principal(group.outputs[0]);
    std::string name =
        node.layer ? replace_all(node.name, fmt::format(".{}.", *node.layer), ".*.") : node.name;
    for (size_t i = 1; i < group.outputs.size(); ++i) {
      const std::string& sibling = group.principal(group.outputs[i]).name;
      name += ", " + sibling.substr(sibling.rfind('.') + 1);
    }
    auto entry = std::ranges::find(times_, name, &OpTime::name);
    if (entry == times_.end()) entry = times_.insert(entry, {name, group.ops(), 0});
    entry->seconds += seconds;
    since_last_ = {};
  }

  std::vector<OpTime> longest_first() {
    std::ranges::sort(times_, std::greater(), &OpTime::seconds);
    return times_;
  }

 private:
  Stopwatch since_last_;
  std::vector<OpTime> times_;
};

}  // namespace

Throughput ThroughputMeter::measure(const Workload& workload, size_t repeats,
                                    bool with_profile) const {
  FixedBatch batch(backend, capacity, workload.sequences, workload.depth + workload.tokens);
  if (workload.depth > 0) append_random(batch, workload.depth, graph.vocabulary_size(), {});
  std::optional<backends::PatchStep> encoder_input;
  if (workload.phase == Workload::Phase::kTower) {
    const size_t tokens = workload.tokens / backends::PatchStep::capacity_for(graph, 1).tokens;
    const auto side = static_cast<size_t>(std::sqrt(tokens));
    encoder_input.emplace(graph, side, side).fill_at_random();
  }
  const auto run = [&](const FixedBatch::Hooks& hooks) {
    const Stopwatch stopwatch;
    if (encoder_input) {
      backend.run_watched(encoder_input->step(), [&](const backends::Trace& trace) {
        if (hooks.on_trace) hooks.on_trace(trace, encoder_input->step());
      });
      return stopwatch.seconds();
    }
    const size_t at_once = workload.phase == Workload::Phase::kPrefill ? workload.tokens : 1;
    for (batch.rewind(workload.depth); batch.length() < workload.depth + workload.tokens;) {
      append_random(batch, at_once, graph.vocabulary_size(), hooks);
    }
    batch.finish();
    return stopwatch.seconds();
  };

  Throughput result{workload};
  Samples experts;
  const auto count = [&](const backends::Trace& trace, const backends::Step& /*step*/) {
    if (trace.group.nodes[0]->as<graph::TopKRouter>() == nullptr) return;
    experts.add(static_cast<double>(count_distinct_experts(trace.read(trace.group.outputs[0]))));
  };
  run({.on_trace = count, .only_watches = true});
  if (experts.size() > 0) result.distinct_experts = experts.mean();
  const Cost cost(graph, backend.rounding(), workload, result.distinct_experts);
  const auto tokens = static_cast<double>(workload.total_tokens());
  result.flops_per_token = cost.flops / tokens;
  result.bytes_per_token = cost.bytes / tokens;
  for (size_t i = 0; i < repeats; ++i) {
    const backends::Limits limits = measure_limits();
    result.limit.add(tokens / cost.seconds(limits));
    result.memory_bound = cost.is_memory_bound(limits);
    batch.use_adapters({});
    const double seconds = run({.runs_ahead = true});
    result.tokens_per_second.add(tokens / seconds);
    batch.use_adapters(adapters);
    if (!adapters.empty()) result.adapter_cost.add(run({.runs_ahead = true}) / seconds - 1);
  }
  if (with_profile) {
    Profiler profiler;
    const auto record = [&](const backends::Trace& trace, const backends::Step& /*step*/) {
      profiler.record(trace.group);
    };
    run({.on_trace = record, .only_watches = true});
    result.profile = profiler.longest_first();
  }
  return result;
}

}  // namespace isoline::measure
