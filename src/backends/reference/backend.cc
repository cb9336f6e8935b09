#include "backends/reference/backend.h"

#include <algorithm>

#include "backends/reference/evaluator.h"
#include "graph/cache_groups.h"

namespace isoline::backends::reference {
namespace {

struct ReferenceAdapter final : LoadedAdapter {
  graph::Adapter meaning;
};

class ReferenceBackend final : public Backend {
 public:
  ReferenceBackend(graph::Graph graph, ThreadPool& pool)
      : graph_(std::move(graph)),
        readers_(graph::readers_of(graph_)),
        evaluator_(graph_, pool),
        values_(graph_.values.size()) {}

  MatrixView run(const Step& step, const Observer& observer) override {
    for (const BlockCopy& copy : step.copies) evaluator_.copy(copy);
    for (const graph::Node& node : graph_.nodes) {
      std::vector<const Matrix*> inputs;
      inputs.reserve(node.inputs.size());
      for (const graph::ValueId input : node.inputs) inputs.push_back(&values_[input]);
      values_[node.output] = evaluator_.evaluate(node.op, inputs, step);
      adapt(node, inputs, step);
      if (observer) {
        const graph::Group group{
            graph::Group::Pattern::kSingle, {&node}, node.inputs, {node.output}};
        observer({graph_, group, "reference", [&](graph::ValueId id) { return values_[id]; }});
      }
      for (const graph::ValueId input : node.inputs) {
        if (readers_[input].back() == &node && input != graph_.hidden) values_[input] = {};
      }
    }
    return values_[graph_.logits].view();
  }

  Matrix hidden(const Step& /*step*/) const override { return values_[graph_.hidden.value()]; }

  std::shared_ptr<const LoadedAdapter> load(const graph::Adapter& adapter) const override {
    auto loaded = std::make_shared<ReferenceAdapter>();
    loaded->meaning = adapter;
    return loaded;
  }

  Rounding rounding() const override { return {}; }
  std::string describe() const override { return "reference"; }

 private:
  // Runs the node again as each adapter has it, and takes that adapter's rows from the result.
  void adapt(const graph::Node& node, std::span<const Matrix* const> inputs, const Step& step) {
    std::vector<const ReferenceAdapter*> by_token;
    for (const Chunk& chunk : step.chunks) {
      by_token.insert(by_token.end(), chunk.length,
                      static_cast<const ReferenceAdapter*>(chunk.adapter));
    }
    const bool has_all_tokens = graph_.values[node.output].axis == graph::Axis::kTokens;
    std::map<const ReferenceAdapter*, Matrix> results;
    Matrix& y = values_[node.output];
    for (size_t row = 0; row < y.rows(); ++row) {
      const ReferenceAdapter* adapter = by_token[has_all_tokens ? row : step.outputs[row]];
      if (adapter == nullptr || !adapter->meaning.affects(node)) continue;
      if (!results.contains(adapter))
        results[adapter] = evaluator_.evaluate(adapter->meaning.apply(node), inputs, step);
      std::ranges::copy(results[adapter].row(row), y.row(row).begin());
    }
  }

  graph::Graph graph_;
  std::vector<std::vector<const graph::Node*>> readers_;
  Evaluator evaluator_;
  std::vector<Matrix> values_;
};

class ReferenceDevice final : public Device {
 public:
  DeviceTraits traits() const override { return {.name = "reference", .is_sharded = false}; }
  Rounding rounding(const BackendOptions& /*options*/) const override { return {}; }

  Footprint footprint(const graph::Graph& graph, const BackendOptions& options) const override {
    return reference::footprint(graph, options.capacity);
  }

  std::unique_ptr<Backend> make_backend(const graph::Graph& graph,
                                        const BackendOptions& /*options*/, ThreadPool& pool,
                                        collective::Link* /*link*/) override {
    return reference::make_backend(graph, pool);
  }

  std::string identity() const override { return "reference"; }
};

}  // namespace

std::shared_ptr<Device> make_device() { return std::make_shared<ReferenceDevice>(); }

Footprint footprint(const graph::Graph& graph, const Capacity& capacity) {
  constexpr size_t kLiveValues = 6;  // A bound for a decoder layer.
  Footprint result;
  for (const graph::Value& value : graph.values) {
    const size_t rows =
        value.axis == graph::Axis::kTokens ? kLiveValues * capacity.tokens : 2 * capacity.outputs;
    result.workspace = std::max(result.workspace, rows * value.width * sizeof(float));
  }
  result.per_block = graph::BlockLayout(graph, [](const graph::KvCache& cache) {
                       return 2 * kBlockTokens * cache.heads * cache.head_size * sizeof(float);
                     }).size;
  size_t state_bytes = 0;
  for (const graph::RecurrentState& state : graph.states) state_bytes += state.bytes();
  if (graph.caches.empty()) result.per_block = std::max<size_t>(state_bytes, 1);
  if (!graph.states.empty()) result.state_blocks = ceil_div(state_bytes, result.per_block);
  return result;
}

std::unique_ptr<Backend> make_backend(graph::Graph graph, ThreadPool& pool) {
  return std::make_unique<ReferenceBackend>(std::move(graph), pool);
}

}  // namespace isoline::backends::reference
