#include "backends/reference/backend.h"

#include <algorithm>

#include "backends/reference/evaluator.h"

namespace isoline::backends::reference {
namespace {

class ReferenceBackend final : public Backend {
 public:
  ReferenceBackend(graph::Graph graph, ThreadPool& pool)
      : graph_(std::move(graph)),
        readers_(graph::readers_of(graph_)),
        evaluator_(graph_.caches, pool),
        values_(graph_.values.size()) {}

  MatrixView run(const Step& step, const Observer& observer) override {
    for (const BlockCopy& copy : step.copies) evaluator_.copy(copy);
    for (const graph::Node& node : graph_.nodes) {
      std::vector<const Matrix*> inputs;
      inputs.reserve(node.inputs.size());
      for (const graph::ValueId input : node.inputs) inputs.push_back(&values_[input]);
      values_[node.output] = evaluator_.evaluate(node.op, inputs, step);
      if (observer) {
        const graph::Group group{
            graph::Group::Pattern::kSingle, {&node}, node.inputs, {node.output}};
        observer({graph_, group, "reference", [&](graph::ValueId id) { return values_[id]; }});
      }
      for (const graph::ValueId input : node.inputs) {
        if (readers_[input].back() == &node) values_[input] = {};
      }
    }
    return values_[graph_.logits].view();
  }

  Rounding rounding() const override { return {}; }
  std::string describe() const override { return "reference"; }

 private:
  graph::Graph graph_;
  std::vector<std::vector<const graph::Node*>> readers_;
  Evaluator evaluator_;
  std::vector<Matrix> values_;
};

}  // namespace

Footprint footprint(const graph::Graph& graph, const Capacity& capacity) {
  constexpr size_t kLiveValues = 6;  // A bound for a decoder layer.
  Footprint result;
  for (const graph::Value& value : graph.values) {
    const size_t rows =
        value.axis == graph::Axis::kTokens ? kLiveValues * capacity.tokens : 2 * capacity.outputs;
    result.workspace = std::max(result.workspace, rows * value.width * sizeof(float));
  }
  for (const graph::KvCache& cache : graph.caches) {
    result.per_block += 2 * kBlockTokens * cache.heads * cache.head_size * sizeof(float);
  }
  return result;
}

std::unique_ptr<Backend> make_backend(graph::Graph graph, ThreadPool& pool) {
  return std::make_unique<ReferenceBackend>(std::move(graph), pool);
}

}  // namespace isoline::backends::reference
