#include "backends/pjrt/lowering/segment.h"

#include "base/overloaded.h"

namespace isoline::backends::pjrt {
namespace {

using enum Feed::Kind;

Tensor lower_norm(Scope& scope, const graph::Norm& op, const NodeParameters& own, const Tensor& x) {
  const size_t size = op.weight.columns();
  const auto count = static_cast<double>(size);
  Tensor runs = reshape(x, {x.type.count() / size, size});
  if (op.kind == graph::Norm::Kind::kLayer) runs = runs - sum(runs, 1) / count;
  const Tensor scale = 1 / unary("sqrt", sum(runs * runs, 1) / count + op.epsilon);
  runs = runs * scale;
  runs = runs * scope.parameter(own.first);
  return reshape(own.bias ? runs + scope.parameter(own.bias) : runs, x.dims());
}

Tensor lower_rope(Scope& scope, const graph::Rope& op, const Tensor& x) {
  const size_t rows = x.dim(0);
  const size_t half = op.rotary->frequencies.size();
  const Tensor turns = scope.feed(kTurns, op.rotary.get());
  const size_t distance = op.rotary->distance();
  const size_t count = x.dim(1) / op.head_size;
  const Tensor cos = reshape(slice(turns, 0, {0, 1}), {rows, 1, half / distance, distance});
  const Tensor sin = reshape(slice(turns, 0, {1, 1}), {rows, 1, half / distance, distance});
  const Tensor heads = reshape(x, {rows, count, op.head_size});
  const Tensor runs =
      reshape(slice(heads, 2, {0, 2 * half}), {rows, count, half / distance, 2 * distance});
  const Tensor a = slice(runs, 3, {0, distance});
  const Tensor b = slice(runs, 3, {distance, distance});
  Tensors parts{
      reshape(concat({a * cos - b * sin, b * cos + a * sin}, 3), {rows, count, 2 * half})};
  if (2 * half < op.head_size)
    parts.push_back(slice(heads, 2, {2 * half, op.head_size - 2 * half}));
  return reshape(concat(parts, 2), x.dims());
}

Tensor lower_positions(Scope& scope, const graph::PositionEmbedding& op,
                       const NodeParameters& own) {
  const Tensor table = reshape(scope.parameter(own.first), {op.table.rows(), op.table.columns()});
  Tensor rows = reshape(scope.feed(kPositions), {scope.shape.rows()});
  if (op.positions_per_row > 1) rows = rows / static_cast<double>(op.positions_per_row);
  return take(table, binary("minimum", rows, static_cast<double>(op.table.rows() - 1)));
}

Tensor lower_inject(Scope& scope, const graph::Inject& op, const Tensor& x) {
  const Tensor features = scope.feed(kFeatures);
  const Tensor own = slice(features, 1, {1 + op.first, x.dim(1)});
  return select(compare(slice(features, 1, {0, 1}), "GT", 0), op.replaces ? own : own + x, x);
}

Tensor lower_slice(const graph::Slice& op, const Tensor& x) {
  const size_t periods = x.dim(1) / op.period;
  const Tensor part = slice(reshape(x, {x.dim(0), periods, op.period}), 2, {op.first, op.count});
  return reshape(part, {x.dim(0), periods * op.count});
}

Tensor activated(ActivationFn fn, const Tensor& x) {
  if (fn == ActivationFn::kIdentity) return x;
  if (fn == ActivationFn::kSilu) return silu(x);
  if (fn == ActivationFn::kQuickGelu) return x * sigmoid(x * kQuickGeluSlope);
  if (fn == ActivationFn::kSignedRoot) fail("a signed root is not implemented for PJRT");
  if (fn == ActivationFn::kTanh) return 2 * sigmoid(x + x) - 1;
  return fn == ActivationFn::kSigmoid ? sigmoid(x) : gelu(x, fn == ActivationFn::kGeluByTanh);
}

Tensor lower_glu(const graph::Glu& op, Tensor gate, Tensor up) {
  if (std::isfinite(op.clamp)) {
    gate = binary("minimum", gate, op.clamp);
    up = binary("minimum", binary("maximum", up, -op.clamp), op.clamp);
  }
  return activated(op.fn, gate) * (op.up_offset != 0 ? up + op.up_offset : up);
}

Tensor lower_join(Scope& scope, size_t count, const Tensor& x) {
  const size_t outputs = scope.shape.outputs;
  const Tensor firsts = reshape(scope.feed(kOutputs), {outputs, 1});
  return reshape(take(x, firsts + iota(scope.program, {outputs, count}, 1)),
                 {outputs, count * x.dim(1)});
}

Tensor lower_node(Scope& scope, const graph::Node& node, const NodeParameters& own) {
  Tensors x;
  for (const graph::ValueId input : node.inputs) x.push_back(scope.value(input));
  const Overloaded visitor{
      [&](const graph::Embedding& op) { return lower_embedding(scope, op, own); },
      [&](const graph::PositionEmbedding& op) { return lower_positions(scope, op, own); },
      [&](const graph::Clamp&) {
        const Tensor above = binary("maximum", x[0], scope.parameter(own.first));
        return binary("minimum", above, scope.parameter(own.second));
      },
      [&](const graph::Input& op) {
        return slice(scope.feed(kFeatures), 1, {1 + op.first, op.width});
      },
      [&](const graph::Inject& op) { return lower_inject(scope, op, x[0]); },
      [&](const graph::Norm& op) { return lower_norm(scope, op, own, x[0]); },
      [&](const graph::Linear&) { return lower_linear(scope, own, x[0]); },
      [&](const graph::Rope& op) { return lower_rope(scope, op, x[0]); },
      [&](const graph::Attention& op) { return lower_attention(scope, op, own, x); },
      [&](const graph::Convolution& op) { return lower_convolution(scope, op, own, x[0]); },
      [&](const graph::GatedDelta& op) { return lower_gated_delta(scope, op, own, x); },
      [&](const graph::TopKRouter& op) { return lower_route(scope, op, own, x[0]); },
      [&](const graph::Dispatch&) { return lower_experts(scope, own, x, false); },
      [&](const graph::Combine&) { return lower_experts(scope, own, x, true); },
      [&](const graph::Slice& op) { return lower_slice(op, x[0]); },
      [&](const graph::Unary& op) { return activated(op.fn, x[0]); },
      [&](const graph::Glu& op) { return lower_glu(op, x[0], x[1]); },
      [&](const graph::Mul&) { return x[0] * x[1]; },
      [&](const graph::Scale& op) { return x[0] * op.factor; },
      [&](const graph::Add&) { return x[0] + x[1]; },
      [&](const graph::SelectOutputs&) { return lower_join(scope, 1, x[0]); },
      [&](const graph::PatchMerge& op) { return lower_join(scope, op.count, x[0]); },
      [&](const graph::Concat&) { return concat(x, 1); },
      [](const graph::HeadLinear&) -> Tensor { fail("a linear for each head is not lowered"); },
      [](const graph::AllGather&) -> Tensor { fail("a gather is no part of a program"); },
  };
  return std::visit(visitor, node.op);
}

}  // namespace

void check_can_lower(const graph::Node& node) {
  if (node.as<graph::HeadLinear>() != nullptr) {
    fail("a linear for each head is not implemented for PJRT (at {}); use --device cpu", node.name);
  }
  if (const auto* op = node.as<graph::TopKRouter>(); op != nullptr && op->top_groups < op->groups) {
    fail("routing by groups is not implemented for PJRT (at {}); use --device cpu", node.name);
  }
  if (const auto* op = node.as<graph::Attention>(); op != nullptr && op->sees_whole_images) {
    fail(
        "attention in both directions within an image is not implemented for PJRT; use "
        "--language-model-only or --device cpu");
  }
  if (const auto* op = node.as<graph::Attention>(); op != nullptr && op->window && !op->causal) {
    fail("a window in both directions is not implemented for PJRT (at {}); use --device cpu",
         node.name);
  }
}

Lowered lower(const Target& target, Segment segment, const Shape& shape,
              const Parameters& parameters) {
  Scope scope(target, shape);
  for (const graph::Group& group : segment) {
    for (const graph::Node* node : group.nodes) {
      scope.define(node->output, lower_node(scope, *node, *parameters.at(node)));
    }
  }
  return scope.finish(segment);
}

Tensor Scope::declare(Argument argument, TensorType type) {
  result_.arguments.push_back(argument);
  return program.argument(std::move(type));
}

Tensor Scope::value(graph::ValueId id) {
  const auto [axis, width] = target.graph.values[id];
  if (!values_.contains(id)) {
    values_[id] = declare(ValueArgument{id}, {Element::kF32, {shape.rows(axis), width}});
  }
  return values_[id];
}

Tensor Scope::feed(Feed::Kind kind, const graph::Rotary* rotary) {
  const Feed key{kind, rotary};
  if (!feeds_.contains(key)) feeds_[key] = declare(key, target.geometry.type_of(key, shape));
  return feeds_[key];
}

Tensor Scope::parameter(const Parameter& stored) { return declare(&stored, stored.type); }

Tensor& Scope::store(size_t index) {
  if (!stores_.contains(index)) {
    stores_[index] = declare(StoreArgument{index}, target.stores.types[index]);
    program.donate(stores_[index], result_.stores.size());
    result_.stores.push_back(index);
  }
  return stores_[index];
}

Lowered Scope::finish(Segment segment) {
  Tensors results;
  for (const size_t index : result_.stores) results.push_back(stores_[index]);
  Tensors record;
  for (const graph::Group& group : segment) {
    for (const graph::ValueId id : group.outputs) {
      const Tensor& value = values_[id];
      if (target.cuts.outlives(id, segment)) {
        result_.values.push_back(id);
        results.push_back(value);
      } else {
        result_.inner.push_back(id);
        record.push_back(reshape(value, {value.type.count()}));
      }
    }
  }
  if (!record.empty()) results.push_back(concat(record, 0));
  result_.text = program.finish(results);
  return std::move(result_);
}

}  // namespace isoline::backends::pjrt
