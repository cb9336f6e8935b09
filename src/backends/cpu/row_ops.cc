#include <algorithm>
#include <cmath>
#include <cstring>
#include <functional>

#include "backends/cpu/fused_op.h"
#include "backends/cpu/task_sizes.h"
#include "base/error.h"
#include "base/overloaded.h"

namespace isoline::backends::cpu {
namespace {

// Fills each row of one value, independently of the others.
class RowOp final : public FusedOp {
 public:
  using Fill = std::function<void(const Step& step, size_t row, size_t thread)>;

  RowOp(const Activation& out, ThreadPool& pool, Fill fill)
      : out_(out), pool_(pool), fill_(std::move(fill)) {}

  void run(const Step& step) override {
    for_each_row(pool_, out_.rows(step), out_.value.width, [&](size_t row, size_t thread) {
      fill_(step, row, thread);
      // A matmul reads BF16 and FP8 in pairs, and so one element past an odd width.
      std::memset(out_.at(row, out_.value.width).data, 0, size_of(out_.encoding));
    });
  }

 private:
  Activation out_;
  ThreadPool& pool_;
  Fill fill_;
};

// `values` has room for whole panels.
void add_low_rank(const PackedAdapter& adapter, graph::ValueId node, size_t token, size_t row,
                  float* values, const Resources& resources) {
  const PackedShrink* shrink = adapter.shrink(node);
  if (shrink == nullptr) return;
  const PackedDelta& delta = *adapter.delta(node);
  const Activation& reduced = resources.adapted.reduced();
  std::vector<float> directions(shrink->scales.size());
  shrink->down->read_channel(token, directions);
  resources.kernels.encode(directions.data(), directions.size(), shrink->scales[0],
                           reduced.at(row));
  for (size_t panel = 0; panel < delta.up->panels(); ++panel) {
    resources.adapted.expand(delta, {.kernels = resources.kernels,
                                     .x = reduced,
                                     .first_row = row,
                                     .rows = 1,
                                     .panel = panel,
                                     .sums = values + panel * kPanelWidth});
  }
}

RowOp::Fill embed(const graph::Embedding& op, graph::ValueId node, const Activation& out,
                  Resources& resources) {
  resources.thread_scratch.reserve(round_up(out.value.width, kPanelWidth) * sizeof(float));
  const Range held{op.first_token, op.table.rows()};
  return [&resources, node, out, held, &own = resources.weights[op.table]](
             const Step& step, size_t row, size_t thread) {
    if (!held.contains(step.tokens[row])) return;
    const size_t token = step.tokens[row] - held.first;
    auto* values = resources.thread_scratch.at<float>(thread, 0);
    const PackedAdapter* adapter = resources.adapted.adapter_of(out.value.axis, row);
    const PackedDelta* delta = adapter != nullptr ? adapter->delta(node) : nullptr;
    const PackedMatrix& table = delta != nullptr && delta->weight != nullptr ? *delta->weight : own;
    table.read_channel(token, {values, out.value.width});
    if (delta != nullptr) add_low_rank(*adapter, node, token, row, values, resources);
    resources.kernels.encode(values, out.value.width, 1, out.at(row));
  };
}

RowOp::Fill embed_positions(const graph::PositionEmbedding& op, const Activation& out,
                            const Resources& resources) {
  return [&resources, op, out, table = op.table.read_rows(0, op.table.rows())](
             const Step& step, size_t row, size_t /*thread*/) {
    const size_t position = step.coordinate(row, 0, resources.angles.position_of(row));
    resources.kernels.encode(table.row(op.row_at(position)).data(), out.value.width, 1,
                             out.at(row));
  };
}

RowOp::Fill normalize(const graph::Norm& op, graph::ValueId node, const Activation& x,
                      const Activation& out, const Resources& resources) {
  const PackedDelta own{.norm_weight = op.gains(), .bias = op.biases()};
  return [&resources, node, x, out, own, epsilon = op.epsilon, kind = op.kind](
             const Step& /*step*/, size_t row, size_t /*thread*/) {
    const PackedDelta* delta = resources.adapted.delta_of(out.value.axis, row, node);
    const PackedDelta& norm = delta != nullptr ? *delta : own;
    const size_t size = norm.norm_weight.size();
    for (size_t i = 0; i < x.value.width; i += size) {
      if (kind == graph::Norm::Kind::kRms) {
        resources.kernels.rms_norm(x.floats(row, i), norm.norm_weight.data(), size, epsilon,
                                   out.at(row, i));
      } else {
        resources.kernels.layer_norm(x.floats(row, i), norm.norm_weight.data(), norm.bias.data(),
                                     size, epsilon, out.at(row, i));
      }
    }
  };
}

RowOp::Fill rope(const graph::Rope& op, const Activation& x, const Activation& out,
                 Resources& resources) {
  const size_t size = op.head_size;
  resources.thread_scratch.reserve(size * sizeof(float));
  return [&resources, x, out, size, distance = op.rotary->distance(),
          angles = resources.angles[*op.rotary]](const Step& /*step*/, size_t row, size_t thread) {
    auto* head = resources.thread_scratch.at<float>(thread, 0);
    for (size_t i = 0; i < x.value.width; i += size) {
      RotaryAngles::rotate(resources.kernels, angles.row(row), distance, x.floats(row, i), size,
                           head);
      resources.kernels.encode(head, size, 1, out.at(row, i));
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

// Takes the experts outside the best groups out of the running. `sums` has room for the groups.
void keep_best_groups(const graph::TopKRouter& op, std::span<float> logits, float* sums) {
  const size_t size = logits.size() / op.groups;
  for (size_t group = 0; group < op.groups; ++group) {
    const std::span<const float> own = logits.subspan(group * size, size);
    std::array<uint32_t, 2> two{};
    choose_largest(own, two);
    sums[group] = own[two[0]] + own[two[1]];
  }
  for (size_t group = 0; group < op.groups; ++group) {
    size_t better = 0;
    for (size_t other = 0; other < op.groups; ++other) {
      if (other < group ? sums[other] >= sums[group] : sums[other] > sums[group]) ++better;
    }
    if (better >= op.top_groups) std::ranges::fill(logits.subspan(group * size, size), -INFINITY);
  }
}

RowOp::Fill route(const graph::TopKRouter& op, const Activation& x, const Activation& out,
                  Resources& resources) {
  const size_t experts = x.value.width;
  resources.thread_scratch.reserve((experts + op.groups + op.top_k) * sizeof(float));
  return [&resources, op, x, out, experts, biases = op.biases(experts),
          factors = op.factors(experts)](const Step& /*step*/, size_t row, size_t thread) {
    const Kernels& kernels = resources.kernels;
    const float* logits = x.floats(row);
    auto* powers = resources.thread_scratch.at<float>(thread, 0);
    const std::span best(
        resources.thread_scratch.at<uint32_t>(thread, (experts + op.groups) * sizeof(float)),
        op.top_k);
    kernels.add(logits, biases.data(), 1, experts, as_floats(powers));
    if (op.top_groups < op.groups) keep_best_groups(op, {powers, experts}, powers + experts);
    choose_largest({powers, experts}, best);
    float total = 1;
    if (op.scoring == graph::TopKRouter::Scoring::kSoftmax) {
      total = kernels.exponentiate(logits, experts, kernels.maximum(logits, experts), 1,
                                   as_floats(powers));
    } else {
      std::copy_n(logits, experts, powers);
      if (!kernels.all_finite(powers, experts)) total = NAN;
    }
    // A NaN must not be lost with an expert that was not chosen.
    if (op.renormalize && !std::isnan(total)) {
      total = 0;
      for (const uint32_t expert : best) total += powers[expert];
      total += graph::TopKRouter::kEpsilon;
    }
    for (size_t slot = 0; slot < op.top_k; ++slot) {
      *out.floats(row, slot) = static_cast<float>(best[slot]);
      *out.floats(row, op.top_k + slot) = powers[best[slot]] / total * factors[best[slot]];
    }
  };
}

RowOp::Fill slice(graph::Slice op, const Activation& x, const Activation& out,
                  const Kernels& kernels) {
  return [&kernels, op, x, out](const Step& /*step*/, size_t row, size_t /*thread*/) {
    for (size_t i = 0; i < out.value.width; i += op.count) {
      kernels.encode(x.floats(row, op.source_of(i)), op.count, 1, out.at(row, i));
    }
  };
}

// With one input, it is a unary op.
RowOp::Fill glu(graph::Glu op, const std::vector<Activation>& in, const Activation& out,
                const Kernels& kernels) {
  return [&kernels, op, in, out](const Step& /*step*/, size_t row, size_t /*thread*/) {
    kernels.glu(op.fn, op.clamp, op.up_offset, in[0].floats(row),
                in.size() > 1 ? in[1].floats(row) : nullptr, out.value.width, out.at(row));
  };
}

RowOp::Fill clamp(const graph::Clamp& op, const Activation& x, const Activation& out,
                  Resources& resources) {
  resources.thread_scratch.reserve(x.value.width * sizeof(float));
  return [&resources, x, out, low = op.low.read_all()[0], high = op.high.read_all()[0]](
             const Step& /*step*/, size_t row, size_t thread) {
    auto* values = resources.thread_scratch.at<float>(thread, 0);
    std::transform(x.floats(row), x.floats(row, x.value.width), values,
                   [&](float value) { return std::min(std::max(value, low), high); });
    resources.kernels.encode(values, x.value.width, 1, out.at(row));
  };
}

// By `factor`, or by the one column of `factors`.
RowOp::Fill scale(const Activation& x, float factor, const std::optional<Activation>& factors,
                  const Activation& out, const Kernels& kernels) {
  return [&kernels, x, factor, factors, out](const Step& /*step*/, size_t row, size_t /*thread*/) {
    kernels.encode(x.floats(row), x.value.width, factors ? *factors->floats(row) : factor,
                   out.at(row));
  };
}

RowOp::Fill add(const Activation& a, const Activation& b, const Activation& out,
                const Kernels& kernels) {
  return [&kernels, a, b, out](const Step& /*step*/, size_t row, size_t /*thread*/) {
    kernels.add(a.floats(row), b.floats(row), 1, a.value.width, out.at(row));
  };
}

RowOp::Fill join(const Activation& x, const Activation& out, const Kernels& kernels) {
  return [&kernels, x, out](const Step& step, size_t row, size_t /*thread*/) {
    const size_t width = x.value.width;
    for (size_t i = 0; i < out.value.width / width; ++i) {
      kernels.encode(x.floats(step.outputs[row] + i), width, 1, out.at(row, i * width));
    }
  };
}

RowOp::Fill concat(const std::vector<Activation>& parts, const Activation& out,
                   const Kernels& kernels) {
  return [&kernels, parts, out](const Step& /*step*/, size_t row, size_t /*thread*/) {
    size_t column = 0;
    for (const Activation& part : parts) {
      kernels.encode(part.floats(row), part.value.width, 1, out.at(row, column));
      column += part.value.width;
    }
  };
}

RowOp::Fill take_features(graph::Input op, const Activation& out, const Kernels& kernels) {
  return [&kernels, op, out](const Step& step, size_t row, size_t /*thread*/) {
    kernels.encode(step.features[row] + op.first, op.width, 1, out.at(row));
  };
}

RowOp::Fill inject(graph::Inject op, const Activation& x, const Activation& out,
                   const Kernels& kernels) {
  return [&kernels, op, x, out](const Step& step, size_t row, size_t /*thread*/) {
    const float* features = step.features_of(row);
    if (features != nullptr && !op.replaces) {
      return kernels.add(x.floats(row), features + op.first, 1, x.value.width, out.at(row));
    }
    kernels.encode(features != nullptr ? features + op.first : x.floats(row), x.value.width, 1,
                   out.at(row));
  };
}

}  // namespace

std::unique_ptr<FusedOp> make_row_op(const graph::Node& node, Resources& resources) {
  const Kernels& kernels = resources.kernels;
  const Activation& out = resources.activations[node.output];
  std::vector<Activation> in;
  in.reserve(node.inputs.size());
  for (const graph::ValueId input : node.inputs) in.push_back(resources.activations[input]);
  const Overloaded fill_for{
      [&](const graph::Embedding& op) { return embed(op, node.output, out, resources); },
      [&](const graph::PositionEmbedding& op) { return embed_positions(op, out, resources); },
      [&](const graph::Clamp& op) { return clamp(op, in[0], out, resources); },
      [&](const graph::Input& op) { return take_features(op, out, kernels); },
      [&](const graph::Inject& op) { return inject(op, in[0], out, kernels); },
      [&](const graph::Norm& op) { return normalize(op, node.output, in[0], out, resources); },
      [&](const graph::TopKRouter& op) { return route(op, in[0], out, resources); },
      [&](const graph::Slice& op) { return slice(op, in[0], out, kernels); },
      [&](const graph::Rope& op) { return rope(op, in[0], out, resources); },
      [&](const graph::Unary& op) { return glu({op.fn}, in, out, kernels); },
      [&](const graph::Glu& op) { return glu(op, in, out, kernels); },
      [&](const graph::Mul&) {
        return in[0].value.width == 1 ? scale(in[1], 1, in[0], out, kernels)
                                      : glu({ActivationFn::kIdentity}, in, out, kernels);
      },
      [&](const graph::Scale& op) { return scale(in[0], op.factor, std::nullopt, out, kernels); },
      [&](const graph::Add&) { return add(in[0], in[1], out, kernels); },
      [&](const graph::SelectOutputs&) { return join(in[0], out, kernels); },
      [&](const graph::PatchMerge&) { return join(in[0], out, kernels); },
      [&](const graph::Concat&) { return concat(in, out, kernels); },
      [&](const auto& /*other*/) -> RowOp::Fill {
        fail("{}: {} does not work row by row", node.name, graph::name_of(node.op));
      },
  };
  return std::make_unique<RowOp>(out, resources.pool, std::visit(fill_for, node.op));
}

}  // namespace isoline::backends::cpu
