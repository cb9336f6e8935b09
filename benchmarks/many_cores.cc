// A simulation of the CPU backend on more cores than this machine has. It plans each step for that
// many threads, times every task on one core, and replays those times through ThreadPool's shares.
// It does not model caches, NUMA nodes or clock speeds, so each figure is an upper bound.
//
//   many_cores MODEL [isoline's flags]

#include <fmt/core.h>

#include <map>
#include <numeric>
#include <queue>

#include "backends/cpu/device.h"
#include "backends/interface/fixed_batch.h"
#include "base/flush_denormals.h"
#include "base/stopwatch.h"
#include "config/engine_flags.h"
#include "config/parser.h"
#include "loading/model/model_source.h"

namespace isoline {
namespace {

// A cache line's way between two sockets of EPYC Milan, as core-to-core-latency publishes it.
constexpr double kTransferSeconds = 200e-9;
constexpr size_t kRounds = 3;

struct Machine {
  size_t cores;
  double bytes_per_second;
};
// With 12 and 24 channels of DDR5-4800, at 80% of their peak.
constexpr std::array kMachines{Machine{64, 370e9}, Machine{192, 740e9}};

struct Workload {
  const char* name;
  size_t sequences;
  size_t depth;
  size_t tokens;
};
constexpr size_t kLongest = 512;
constexpr std::array kWorkloads{Workload{"prefill 512", 1, 0, kLongest},
                                Workload{"decode", 1, 64, 1},
                                Workload{"decode, 16 sequences", 16, 64, 1}};

// One fused group, as one core ran it.
struct Timing {
  std::string name;
  double weight_bytes = 0;
  double serial = 0;  // Outside any loop.
  std::vector<std::vector<double>> loops;
};

class TimingPool final : public ThreadPool {
 public:
  using ThreadPool::ThreadPool;

  // From now on, loops run on the calling thread alone.
  void start() {
    timing_ = Timing();
    since_ = {};
  }
  Timing take() {
    timing_->serial += since_.seconds();
    return *timing_;
  }

  // Whichever thread is free first claims its next task.
  double replay(const std::vector<double>& tasks) const {
    if (tasks.size() <= 1) return tasks.empty() ? 0 : tasks[0];
    // A time, a thread, its distance, and whether it has found work there.
    using State = std::tuple<double, size_t, size_t, bool>;
    std::priority_queue<State, std::vector<State>, std::greater<>> threads;
    std::vector<size_t> next;
    for (size_t thread = 0; thread < size(); ++thread) {
      threads.emplace(0, thread, 0, false);
      next.push_back(tasks.size() * thread / size());
    }
    double end = 0;
    while (!threads.empty()) {
      const auto [time, thread, distance, found_work] = threads.top();
      threads.pop();
      if (distance >= size()) continue;
      const size_t share = (thread + distance) % size();
      const double claimed = time + kTransferSeconds;
      if (next[share] == tasks.size() * (share + 1) / size()) {
        threads.emplace(claimed, thread, next_distance(distance, found_work), false);
        continue;
      }
      const double done = claimed + tasks[next[share]++];
      end = std::max(end, done);
      threads.emplace(done, thread, distance, true);
    }
    // To start and to end; and at each level of the tree, all children queue for its counter.
    size_t transfers = 3;
    for (size_t width = 1; width < size(); width *= kFanIn) transfers += kFanIn;
    return end + static_cast<double>(transfers) * kTransferSeconds;
  }

 private:
  void run(size_t count, Loop loop) override {
    if (!timing_) return ThreadPool::run(count, loop);
    const FlushDenormals flush;
    timing_->serial += since_.seconds();
    std::vector<double>& tasks = timing_->loops.emplace_back(count);
    for (size_t index = 0; index < count; ++index) {
      const Stopwatch stopwatch;
      loop.call(loop.body, index, 0);
      tasks[index] = stopwatch.seconds();
    }
    since_ = {};
  }

  std::optional<Timing> timing_;
  Stopwatch since_;
};

// An interruption of one task would hold up the whole simulated machine.
void keep_shortest(Timing& kept, const Timing& other) {
  kept.serial = std::min(kept.serial, other.serial);
  for (size_t i = 0; i < kept.loops.size(); ++i) {
    std::ranges::transform(kept.loops[i], other.loops[i], kept.loops[i].begin(), std::ranges::min);
  }
}

std::vector<Timing> time_step(backends::Backend& backend, const backends::Capacity& capacity,
                              TimingPool& pool, const Workload& workload) {
  using backends::FixedBatch;
  FixedBatch batch(backend, capacity, workload.sequences, workload.depth + workload.tokens);
  const auto append = [&](size_t count, const FixedBatch::Hooks& hooks) {
    const std::vector tokens(workload.sequences, std::vector<TokenId>(count, 1));
    batch.append(tokens, FixedBatch::Wanted::kLast, hooks);
  };
  if (workload.depth > 0) append(workload.depth, {});
  std::vector<Timing> groups;
  for (size_t round = 0; round < kRounds; ++round) {
    size_t index = 0;
    const auto record = [&](const backends::Trace& trace, const backends::Step& /*step*/) {
      Timing timing = pool.take();
      timing.name = trace.group.ops();
      for (const graph::Node* node : trace.group.nodes) {
        const auto* linear = node->as<graph::Linear>();
        if (linear != nullptr) timing.weight_bytes += static_cast<double>(linear->weight.bytes());
      }
      round == 0 ? groups.push_back(std::move(timing)) : keep_shortest(groups[index++], timing);
      pool.start();
    };
    batch.rewind(workload.depth);
    pool.start();
    append(workload.tokens, {.on_trace = record});
  }
  return groups;
}

struct Result {
  double seconds = 0;
  double memory_seconds = 0;  // To read the weights.
  std::map<std::string, double> by_ops;
};

std::vector<Result> simulate(const loading::ModelSource& source, Machine machine,
                             const std::shared_ptr<backends::SharedWeights>& weights) {
  const backends::Capacity capacity{.tokens = kLongest, .outputs = 16, .blocks = 32};
  TimingPool pool(machine.cores);
  const auto device = backends::cpu::make_device();
  device->open({.shared_weights = weights});
  const auto backend =
      device->make_backend(source.model.graph, {source.dtype, capacity}, pool, nullptr);
  std::vector<Result> results;
  for (const Workload& workload : kWorkloads) {
    Result& result = results.emplace_back();
    for (const Timing& group : time_step(*backend, capacity, pool, workload)) {
      double seconds = group.serial;
      for (const std::vector<double>& tasks : group.loops) {
        seconds += machine.cores > 1 ? pool.replay(tasks) : std::reduce(tasks.begin(), tasks.end());
      }
      const double memory_seconds = group.weight_bytes / machine.bytes_per_second;
      result.memory_seconds += memory_seconds;
      result.seconds += std::max(seconds, memory_seconds);
      result.by_ops[group.name] += std::max(seconds, memory_seconds);
    }
  }
  return results;
}

void report(const std::vector<std::string>& arguments) {
  loading::Options options;
  config::parse_flags(config::engine_flags(options), arguments);
  config::require_model(options);
  const loading::ModelSource source(options);
  const graph::Graph& graph = source.model.graph;
  if (graph::largest_top_k(graph) > 1 || !graph.states.empty() || graph.cache_groups.size() > 1) {
    fail("only dense models with full attention are simulated");
  }
  const auto weights = std::make_shared<backends::SharedWeights>();
  const std::vector<Result> alone = simulate(source, {1, INFINITY}, weights);
  fmt::print("Simulated, not measured. Shares are of the cores' time and of memory bandwidth.\n");
  for (const Machine& machine : kMachines) {
    const std::vector<Result> results = simulate(source, machine, weights);
    for (size_t i = 0; i < kWorkloads.size(); ++i) {
      const auto& [seconds, memory_seconds, by_ops] = results[i];
      fmt::print("{} cores, {}: {:.2f} ms, {:.0f}% of the cores, {:.0f}% of the memory\n",
                 machine.cores, kWorkloads[i].name, 1e3 * seconds,
                 100 * alone[i].seconds / seconds / static_cast<double>(machine.cores),
                 100 * memory_seconds / seconds);
      for (const auto& [ops, own] : by_ops) fmt::print("  {:8.3f} ms  {}\n", 1e3 * own, ops);
    }
  }
}

}  // namespace
}  // namespace isoline

int main(int count, char** arguments) try {
  isoline::report({arguments + 1, arguments + count});
} catch (const std::exception& error) {
  fmt::print(stderr, "{}\n", error.what());
  return 1;
}
