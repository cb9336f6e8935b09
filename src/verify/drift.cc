#include "verify/drift.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <map>

#include "backends/interface/fixed_batch.h"
#include "verify/op_check.h"

namespace isoline::verify {
namespace {

double worst_relative_error(const Matrix& actual, const Matrix& expected) {
  double worst = 0;
  for (size_t row = 0; row < actual.rows(); ++row) {
    double difference = 0;
    double size = 1e-60;
    for (size_t i = 0; i < actual.columns(); ++i) {
      const double wanted = expected.row(row)[i];
      difference += (actual.row(row)[i] - wanted) * (actual.row(row)[i] - wanted);
      size += wanted * wanted;
    }
    worst = std::max(worst, std::isnan(difference) ? INFINITY : std::sqrt(difference / size));
  }
  return worst;
}

// Runs the reference beside a backend, on its own activations.
class Shadow {
 public:
  Shadow(ThreadPool& pool, const graph::Adapter* adapter) : pool_(pool), adapter_(adapter) {}

  void follow(const backends::Trace& trace, const backends::Step& step) {
    if (!evaluator_) {
      evaluator_.emplace(trace.graph, pool_);
      readers_ = graph::readers_of(trace.graph);
    }
    for (const graph::Node* node : trace.group.nodes) {
      std::vector<const Matrix*> inputs;
      for (const graph::ValueId input : node->inputs) inputs.push_back(&values_.at(input));
      values_[node->output] = evaluator_->evaluate(
          adapter_ != nullptr ? adapter_->apply(*node) : node->op, inputs, step);
      reads_left_[node->output] = readers_[node->output].size();
      for (const graph::ValueId input : node->inputs) {
        if (--reads_left_[input] == 0) values_.erase(input);
      }
    }
  }

  const Matrix& operator[](graph::ValueId value) const { return values_.at(value); }

 private:
  ThreadPool& pool_;
  const graph::Adapter* adapter_;
  std::optional<backends::reference::Evaluator> evaluator_;
  std::vector<std::vector<const graph::Node*>> readers_;
  std::map<graph::ValueId, Matrix> values_;
  std::map<graph::ValueId, size_t> reads_left_;
};

}  // namespace

std::string Drift::explain(double allowed) const {
  if (fault) return "The first op to drift is " + *fault;
  const auto first = std::ranges::find_if(ops, [&](const Op& op) { return op.error > allowed; });
  if (first == ops.end()) {
    return fmt::format(
        "No op drifts by more than {} from the reference backend, and the logits by {:.2g}. The "
        "expected outputs may come from another checkpoint, config or precision.",
        allowed, ops.back().error);
  }
  return fmt::format(
      "The first op to drift by more than {} from the reference backend is {}, by {:.2g}; the "
      "logits drift by {:.2g}. Every op is right on its own inputs, so this is rounding that "
      "builds up.",
      allowed, first->description, first->error, ops.back().error);
}

Drift trace_drift(backends::Backend& backend, const backends::Capacity& capacity,
                  const std::vector<TokenId>& tokens, ThreadPool& pool,
                  const graph::Adapter* adapter) {
  Drift drift;
  Shadow reference(pool, adapter);
  OpCheck check(backend.rounding(), Depth::kFull, pool, adapter);
  std::map<graph::ValueId, size_t> index;
  const auto observe = [&](const backends::Trace& trace, const backends::Step& step) {
    if (!drift.fault) drift.fault = check.check(trace, step);
    reference.follow(trace, step);
    for (const graph::ValueId output : trace.group.outputs) {
      if (index.try_emplace(output, drift.ops.size()).second) {
        drift.ops.push_back({check.describe(trace, output), trace.group.principal(output).layer});
      }
      double& error = drift.ops[index[output]].error;
      error = std::max(error, worst_relative_error(trace.read(output), reference[output]));
    }
  };
  backends::FixedBatch batch(backend, capacity, 1, tokens.size());
  const auto loaded = adapter != nullptr ? backend.load(*adapter) : nullptr;
  batch.use_adapters({loaded.get()});
  const std::vector prefilled(tokens.begin(), tokens.end() - 1);
  for (const std::vector<TokenId>& part : {prefilled, std::vector{tokens.back()}}) {
    batch.append({&part, 1}, backends::FixedBatch::Wanted::kAll, {.on_trace = observe});
  }
  return drift;
}

}  // namespace isoline::verify
