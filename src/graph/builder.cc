#include "graph/builder.h"

#include <cmath>

#include "base/error.h"

namespace isoline::graph {
namespace {

void check_divides(const std::string& name, size_t part, size_t whole, std::string_view what) {
  if (part == 0 || whole % part != 0) {
    fail("{}: {} ({}) does not divide {}", name, what, part, whole);
  }
}

}  // namespace

ValueId Builder::embedding(std::string name, Embedding op) {
  const Value output{Axis::kTokens, op.table.columns()};
  return append(std::move(name), std::move(op), {}, output);
}

ValueId Builder::rms_norm(std::string name, ValueId x, RmsNorm op) {
  check_divides(name, op.weight.columns(), width(x), "the weight's size");
  return append(std::move(name), std::move(op), {x}, graph_.values[x]);
}

ValueId Builder::linear(std::string name, ValueId x, Linear op) {
  if (op.weight.columns() != width(x)) {
    fail("{}: the weight takes {} inputs, and is given {}", name, op.weight.columns(), width(x));
  }
  if (op.bias && op.bias->columns() != op.weight.rows()) {
    fail("{}: {} biases for {} outputs", name, op.bias->columns(), op.weight.rows());
  }
  const Value output{graph_.values[x].axis, op.weight.rows()};
  return append(std::move(name), std::move(op), {x}, output);
}

ValueId Builder::rope(std::string name, ValueId x, Rope op) {
  check_has_all_tokens(name, x);
  check_divides(name, op.head_size, width(x), "the head size");
  if (2 * op.rotary->frequencies.size() != op.head_size) {
    fail("{}: {} frequencies cannot turn a head of {} elements in pairs", name,
         op.rotary->frequencies.size(), op.head_size);
  }
  return append(std::move(name), std::move(op), {x}, graph_.values[x]);
}

ValueId Builder::attention(std::string name, ValueId queries, ValueId keys, ValueId values,
                           const AttentionOptions& options) {
  check_has_all_tokens(name, queries);
  check_has_all_tokens(name, keys);
  check_alike(name, keys, values);
  if (options.window == 0) fail("{}: the window is empty", name);
  check_divides(name, options.head_size, width(queries), "the head size");
  check_divides(name, options.head_size, width(keys), "the head size");
  const size_t heads = width(queries) / options.head_size;
  const size_t kv_heads = width(keys) / options.head_size;
  check_divides(name, kv_heads, heads, "the number of key-value heads");

  const Attention op{
      .cache = graph_.caches.size(),
      .heads = heads,
      .scale = static_cast<float>(1 / std::sqrt(static_cast<double>(options.head_size))),
      .window = options.window};
  graph_.caches.push_back({kv_heads, options.head_size, options.cache_scales});
  return append(std::move(name), op, {queries, keys, values}, graph_.values[queries]);
}

ValueId Builder::swiglu(std::string name, ValueId gate, ValueId up) {
  check_alike(name, gate, up);
  return append(std::move(name), SwiGlu{}, {gate, up}, graph_.values[gate]);
}

ValueId Builder::add(std::string name, ValueId a, ValueId b) {
  check_alike(name, a, b);
  return append(std::move(name), Add{}, {a, b}, graph_.values[a]);
}

ValueId Builder::select_outputs(std::string name, ValueId x) {
  check_has_all_tokens(name, x);
  return append(std::move(name), SelectOutputs{}, {x}, {Axis::kOutputs, width(x)});
}

Graph Builder::finish(ValueId logits) {
  if (graph_.values[logits].axis != Axis::kOutputs) fail("the logits must follow select_outputs");
  graph_.logits = logits;
  return std::move(graph_);
}

ValueId Builder::append(std::string name, Op op, std::vector<ValueId> inputs, Value output) {
  const ValueId id = graph_.values.size();
  graph_.values.push_back(output);
  graph_.nodes.push_back({std::move(name), std::move(op), std::move(inputs), id, layer_});
  return id;
}

void Builder::check_alike(const std::string& name, ValueId a, ValueId b) const {
  if (width(a) != width(b)) fail("{}: widths {} and {} differ", name, width(a), width(b));
  if (graph_.values[a].axis != graph_.values[b].axis) fail("{}: the inputs' rows differ", name);
}

void Builder::check_has_all_tokens(const std::string& name, ValueId x) const {
  if (graph_.values[x].axis != Axis::kTokens) fail("{}: cannot follow select_outputs", name);
}

}  // namespace isoline::graph
