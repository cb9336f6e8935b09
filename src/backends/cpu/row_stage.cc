#include <algorithm>
#include <cmath>
#include <cstring>
#include <functional>

#include "backends/cpu/stage.h"
#include "base/error.h"

namespace isoline::backends::cpu {
namespace {

// Fills each row of one value, independently of the others.
class RowStage final : public Stage {
 public:
  using Fill = std::function<void(const Step& step, size_t row, size_t thread)>;

  RowStage(const Activation& out, ThreadPool& pool, Fill fill)
      : out_(out), pool_(pool), fill_(std::move(fill)) {}

  void run(const Step& step) override {
    constexpr size_t kRowsPerTask = 8;
    const size_t rows = out_.rows(step);
    pool_.for_each(ceil_div(rows, kRowsPerTask), [&](size_t task, size_t thread) {
      for (size_t row = task * kRowsPerTask; row < std::min(rows, (task + 1) * kRowsPerTask);
           ++row) {
        fill_(step, row, thread);
        // A product reads BF16 and FP8 in pairs, and so one element past an odd width.
        std::memset(out_.at(row, out_.value.width).data, 0, size_of(out_.encoding));
      }
    });
  }

 private:
  Activation out_;
  ThreadPool& pool_;
  Fill fill_;
};

// `values` has room for whole panels.
void add_low_rank(const PackedAdapter& adapter, graph::ValueId node, TokenId token, size_t row,
                  float* values, const Resources& resources) {
  const PackedReduction* reduction = adapter.reduction(node);
  if (reduction == nullptr) return;
  const PackedChange& change = *adapter.change(node);
  const Activation& reduced = resources.adapted.reduced();
  std::vector<float> directions(reduction->scales.size());
  reduction->down->read_channel(token, directions);
  resources.kernels.encode(directions.data(), directions.size(), reduction->scales[0],
                           reduced.at(row));
  for (size_t panel = 0; panel < change.up->panels(); ++panel) {
    resources.adapted.expand(change, {.kernels = resources.kernels,
                                      .x = reduced,
                                      .first_row = row,
                                      .rows = 1,
                                      .panel = panel,
                                      .sums = values + panel * kPanelWidth});
  }
}

RowStage::Fill embed(const graph::Embedding& op, graph::ValueId node, const Activation& out,
                     Resources& resources) {
  resources.thread_scratch.reserve(round_up(out.value.width, kPanelWidth) * sizeof(float));
  return [&resources, node, out, &own = resources.weights[op.table]](const Step& step, size_t row,
                                                                     size_t thread) {
    auto* values = resources.thread_scratch.at<float>(thread, 0);
    const PackedAdapter* adapter = resources.adapted.adapter_of(out.value.axis, row);
    const PackedChange* change = adapter != nullptr ? adapter->change(node) : nullptr;
    const PackedMatrix& table =
        change != nullptr && change->weight != nullptr ? *change->weight : own;
    table.read_channel(step.tokens[row], {values, out.value.width});
    if (change != nullptr) add_low_rank(*adapter, node, step.tokens[row], row, values, resources);
    resources.kernels.encode(values, out.value.width, 1, out.at(row));
  };
}

RowStage::Fill normalize(const graph::RmsNorm& op, graph::ValueId node, const Activation& x,
                         const Activation& out, const Resources& resources) {
  return [&resources, node, x, out, own = op.gains(), epsilon = op.epsilon](
             const Step& /*step*/, size_t row, size_t /*thread*/) {
    const PackedChange* change = resources.adapted.change_of(out.value.axis, row, node);
    const std::vector<float>& weight = change != nullptr ? change->norm_weight : own;
    for (size_t i = 0; i < x.value.width; i += weight.size()) {
      resources.kernels.rms_norm(x.floats(row, i), weight.data(), weight.size(), epsilon,
                                 out.at(row, i));
    }
  };
}

// Leaves the numbers of the largest logits in `best`, in ascending order. It is ordered by logit
// until the end, so that most experts are turned down by one comparison.
void choose_largest(std::span<const float> logits, std::span<uint32_t> best) {
  size_t count = 0;
  for (uint32_t expert = 0; expert < logits.size(); ++expert) {
    if (count == best.size() && !(logits[expert] > logits[best.back()])) continue;
    count = std::min(count + 1, best.size());
    size_t place = count - 1;
    for (; place > 0 && logits[expert] > logits[best[place - 1]]; --place) {
      best[place] = best[place - 1];
    }
    best[place] = expert;
  }
  std::ranges::sort(best);
}

RowStage::Fill route(graph::Route op, const Activation& x, const Activation& out,
                     Resources& resources) {
  const size_t experts = x.value.width;
  resources.thread_scratch.reserve((experts + op.chosen) * sizeof(float));
  return [&resources, op, x, out, experts](const Step& /*step*/, size_t row, size_t thread) {
    const Kernels& kernels = resources.kernels;
    const float* logits = x.floats(row);
    auto* powers = resources.thread_scratch.at<float>(thread, 0);
    const std::span best(resources.thread_scratch.at<uint32_t>(thread, experts * sizeof(float)),
                         op.chosen);
    choose_largest({logits, experts}, best);
    float total = kernels.exponentiate(logits, experts, kernels.maximum(logits, experts), 1,
                                       as_floats(powers));
    // A NaN must not be lost with an expert that was not chosen.
    if (op.renormalize && !std::isnan(total)) {
      total = 0;
      for (const uint32_t expert : best) total += powers[expert];
    }
    for (size_t slot = 0; slot < op.chosen; ++slot) {
      *out.floats(row, slot) = static_cast<float>(best[slot]);
      *out.floats(row, op.chosen + slot) = powers[best[slot]] / total;
    }
  };
}

RowStage::Fill slice(graph::Slice op, const Activation& x, const Activation& out,
                     const Kernels& kernels) {
  return [&kernels, op, x, out](const Step& /*step*/, size_t row, size_t /*thread*/) {
    for (size_t i = 0; i < out.value.width; i += op.count) {
      kernels.encode(x.floats(row, op.source_of(i)), op.count, 1, out.at(row, i));
    }
  };
}

RowStage::Fill gate(Gate kind, const Activation& gates, const Activation& x, const Activation& out,
                    const Kernels& kernels) {
  return [&kernels, kind, gates, x, out](const Step& /*step*/, size_t row, size_t /*thread*/) {
    kernels.gate(kind, gates.floats(row), x.floats(row), x.value.width, out.at(row));
  };
}

RowStage::Fill add(const Activation& a, const Activation& b, const Activation& out,
                   const Kernels& kernels) {
  return [&kernels, a, b, out](const Step& /*step*/, size_t row, size_t /*thread*/) {
    kernels.add(a.floats(row), b.floats(row), 1, a.value.width, out.at(row));
  };
}

RowStage::Fill select(const Activation& x, const Activation& out, const Kernels& kernels) {
  return [&kernels, x, out](const Step& step, size_t row, size_t /*thread*/) {
    kernels.encode(x.floats(step.outputs[row]), x.value.width, 1, out.at(row));
  };
}

}  // namespace

std::unique_ptr<Stage> make_row_stage(const graph::Node& node, Resources& resources) {
  const Activation& out = resources.activations[node.output];
  const auto input = [&](size_t index) { return resources.activations[node.inputs[index]]; };
  RowStage::Fill fill;
  if (const auto* embedding = node.as<graph::Embedding>()) {
    fill = embed(*embedding, node.output, out, resources);
  } else if (const auto* norm = node.as<graph::RmsNorm>()) {
    fill = normalize(*norm, node.output, input(0), out, resources);
  } else if (const auto* choice = node.as<graph::Route>()) {
    fill = route(*choice, input(0), out, resources);
  } else if (const auto* columns = node.as<graph::Slice>()) {
    fill = slice(*columns, input(0), out, resources.kernels);
  } else if (node.as<graph::SwiGlu>() != nullptr) {
    fill = gate(Gate::kSilu, input(0), input(1), out, resources.kernels);
  } else if (node.as<graph::SigmoidGate>() != nullptr) {
    fill = gate(input(0).value.width == 1 ? Gate::kOneSigmoid : Gate::kSigmoid, input(0), input(1),
                out, resources.kernels);
  } else if (node.as<graph::Add>() != nullptr) {
    fill = add(input(0), input(1), out, resources.kernels);
  } else if (node.as<graph::SelectOutputs>() != nullptr) {
    fill = select(input(0), out, resources.kernels);
  } else {
    fail("{}: the CPU backend runs {} only as part of a fused group", node.name,
         graph::name_of(node.op));
  }
  return std::make_unique<RowStage>(out, resources.pool, std::move(fill));
}

}  // namespace isoline::backends::cpu
