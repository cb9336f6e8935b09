#include "graph/builder.h"

#include <algorithm>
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

ValueId Builder::position_embedding(std::string name, PositionEmbedding op) {
  const Value output{Axis::kTokens, op.table.columns()};
  return append(std::move(name), std::move(op), {}, output);
}

ValueId Builder::input(std::string name, Input op) {
  return append(std::move(name), op, {}, {Axis::kTokens, op.width});
}

ValueId Builder::inject(std::string name, ValueId x, Inject op) {
  check_has_all_tokens(name, x);
  return append(std::move(name), op, {x}, graph_.values[x]);
}

ValueId Builder::norm(std::string name, ValueId x, Norm op) {
  if (op.bias && op.kind == Norm::Kind::kRms) fail("{}: an RMS norm takes no bias", name);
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

ValueId Builder::head_linear(std::string name, ValueId x, HeadLinear op) {
  if (op.matrices.size() * op.head_size != width(x) ||
      std::max(op.multiplied.end(), op.copied.end()) > op.head_size ||
      op.matrices.front().columns() != op.multiplied.count) {
    fail("{}: its matrices do not fit the {} inputs that it is given", name, width(x));
  }
  // A matmul reads BF16 in pairs.
  check_divides(name, 2, op.multiplied.count, "a pair");
  check_divides(name, 2, op.output_size(), "a pair");
  const Value output{graph_.values[x].axis, op.matrices.size() * op.output_size()};
  return append(std::move(name), std::move(op), {x}, output);
}

ValueId Builder::rope(std::string name, ValueId x, Rope op) {
  check_divides(name, op.rotary->distance(), op.rotary->frequencies.size(), "a pair's distance");
  check_has_all_tokens(name, x);
  check_divides(name, op.head_size, width(x), "the head size");
  if (2 * op.rotary->frequencies.size() > op.head_size) {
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

  if (options.sinks && options.sinks->columns() != heads) {
    fail("{}: {} sinks for {} heads", name, options.sinks->columns(), heads);
  }

  const double scale =
      options.scale.value_or(1 / std::sqrt(static_cast<double>(options.head_size)));
  Attention op{.cache = cache_for(keys, values, options),
               .heads = heads,
               .scale = static_cast<float>(scale),
               .window = options.window,
               .causal = options.causal,
               .sees_whole_images = options.sees_whole_images,
               .sinks = options.sinks};
  return append(std::move(name), std::move(op), {queries, keys, values}, graph_.values[queries]);
}

// Attention that is not causal needs its keys only while it runs, so such layers share a cache too.
size_t Builder::cache_for(ValueId keys, ValueId values, const AttentionOptions& options) {
  for (const Node& node : graph_.nodes) {
    const auto* other = node.as<Attention>();
    if (other == nullptr || other->causal != options.causal) continue;
    const bool is_alike = width(node.inputs[1]) == width(keys) &&
                          graph_.caches[other->cache].head_size == options.head_size;
    const bool is_same =
        node.inputs[1] == keys && node.inputs[2] == values && other->window == options.window;
    if (is_alike && (is_same || !options.causal)) return other->cache;
  }
  graph_.caches.push_back({.heads = width(keys) / options.head_size,
                           .head_size = options.head_size,
                           .scales = options.cache_scales,
                           .is_latent = keys == values && options.causal});
  return graph_.caches.size() - 1;
}

ValueId Builder::convolution(std::string name, ValueId x, Weight taps) {
  check_has_all_tokens(name, x);
  if (taps.rows() != width(x)) {
    fail("{}: there are taps for {} channels, and it is given {}", name, taps.rows(), width(x));
  }
  const size_t state = graph_.states.size();
  graph_.states.push_back({1, taps.columns() - 1, width(x)});
  return append(std::move(name), Convolution{state, std::move(taps)}, {x}, graph_.values[x]);
}

ValueId Builder::gated_delta(std::string name, const DeltaInputs& inputs, size_t key_heads,
                             Weight log_rates, Weight step_biases) {
  const auto [queries, keys, values, strengths, steps] = inputs;
  for (const ValueId x : {queries, values, steps}) check_has_all_tokens(name, x);
  check_alike(name, queries, keys);
  check_alike(name, strengths, steps);
  const size_t heads = width(steps);
  check_divides(name, key_heads, width(keys), "the number of key heads");
  check_divides(name, key_heads, heads, "the number of key heads");
  check_divides(name, heads, width(values), "the number of value heads");
  if (log_rates.columns() != heads || step_biases.columns() != heads) {
    fail("{}: each of {} heads needs one rate and one bias", name, heads);
  }
  GatedDelta op{graph_.states.size(),    key_heads,
                width(keys) / key_heads, width(values) / heads,
                std::move(log_rates),    std::move(step_biases)};
  graph_.states.push_back({heads, op.key_size, op.value_size});
  return append(std::move(name), std::move(op), {queries, keys, values, strengths, steps},
                graph_.values[values]);
}

ValueId Builder::route(std::string name, ValueId logits, TopKRouter op) {
  check_divides(name, op.groups, width(logits), "the number of groups");
  const size_t group = width(logits) / op.groups;
  if (op.top_k == 0 || op.top_groups > op.groups || op.top_k > op.top_groups * group) {
    fail("{}: cannot choose {} of {} experts", name, op.top_k, op.top_groups * group);
  }
  if (op.groups > 1 && group < 2) fail("{}: a group needs at least two experts", name);
  if (op.scoring == TopKRouter::Scoring::kSoftmax && (op.bias || op.top_groups < op.groups)) {
    fail("{}: routing by softmax takes neither a bias nor groups", name);
  }
  const Value output{graph_.values[logits].axis, 2 * op.top_k};
  return append(std::move(name), std::move(op), {logits}, output);
}

ValueId Builder::dispatch(std::string name, ValueId x, ValueId routes,
                          std::vector<Expert> experts) {
  check_same_rows(name, x, routes);
  Dispatch op{adopt(name, routes, width(x), std::move(experts))};
  const Value output{graph_.values[x].axis, width(routes) / 2 * width(op.experts->front().output)};
  return append(std::move(name), std::move(op), {x, routes}, output);
}

ValueId Builder::combine(std::string name, ValueId x, ValueId routes, std::vector<Expert> experts) {
  check_same_rows(name, x, routes);
  const size_t top_k = width(routes) / 2;
  check_divides(name, top_k, width(x), "the number of a token's experts");
  Combine op{adopt(name, routes, width(x) / top_k, std::move(experts))};
  const Value output = graph_.values[op.experts->front().output];
  return append(std::move(name), std::move(op), {x, routes}, output);
}

Experts Builder::adopt(const std::string& name, ValueId routes, size_t inputs,
                       std::vector<Expert> experts) {
  const auto router = std::ranges::find(graph_.nodes, routes, &Node::output);
  if (router->as<TopKRouter>() == nullptr || width(router->inputs[0]) != experts.size()) {
    fail("{}: {} does not choose among its {} experts", name, router->name, experts.size());
  }
  const Value output{graph_.values[routes].axis, experts.front().weight.rows()};
  auto nodes = std::make_shared<std::vector<Node>>();
  nodes->reserve(experts.size());
  for (auto& [expert, weight, bias] : experts) {
    if (weight.rows() != output.width || weight.columns() != inputs) {
      fail("{}: the weight is {} by {}, not {} by {}", expert, weight.rows(), weight.columns(),
           output.width, inputs);
    }
    nodes->push_back({std::move(expert),
                      Linear{std::move(weight), std::move(bias)},
                      {},
                      graph_.values.size(),
                      layer_});
    graph_.values.push_back(output);
  }
  return nodes;
}

ValueId Builder::slice(std::string name, ValueId x, Slice op) {
  check_divides(name, op.period, width(x), "the period");
  if (op.count == 0 || op.first + op.count > op.period) {
    fail("{}: {} columns from {} are not within {}", name, op.count, op.first, op.period);
  }
  return append(std::move(name), op, {x}, {graph_.values[x].axis, width(x) / op.period * op.count});
}

ValueId Builder::unary(std::string name, ValueId x, Unary op) {
  return append(std::move(name), op, {x}, graph_.values[x]);
}

ValueId Builder::glu(std::string name, ValueId gate, ValueId up, Glu op) {
  check_alike(name, gate, up);
  return append(std::move(name), op, {gate, up}, graph_.values[gate]);
}

ValueId Builder::clamp(std::string name, ValueId x, Clamp op) {
  return append(std::move(name), std::move(op), {x}, graph_.values[x]);
}

ValueId Builder::mul(std::string name, ValueId a, ValueId b) {
  check_same_rows(name, a, b);
  if (width(a) != 1) check_alike(name, a, b);
  return append(std::move(name), Mul{}, {a, b}, graph_.values[b]);
}

ValueId Builder::scale(std::string name, ValueId x, Scale op) {
  return append(std::move(name), op, {x}, graph_.values[x]);
}

ValueId Builder::add(std::string name, ValueId a, ValueId b) {
  check_alike(name, a, b);
  return append(std::move(name), Add{}, {a, b}, graph_.values[a]);
}

ValueId Builder::select_outputs(std::string name, ValueId x) {
  check_has_all_tokens(name, x);
  return append(std::move(name), SelectOutputs{}, {x}, {Axis::kOutputs, width(x)});
}

ValueId Builder::patch_merge(std::string name, ValueId x, PatchMerge op) {
  check_has_all_tokens(name, x);
  return append(std::move(name), op, {x}, {Axis::kOutputs, op.count * width(x)});
}

ValueId Builder::concat(std::string name, std::vector<ValueId> parts) {
  Value output{graph_.values[parts.front()].axis};
  for (const ValueId part : parts) {
    check_same_rows(name, parts.front(), part);
    output.width += width(part);
  }
  return append(std::move(name), Concat{}, std::move(parts), output);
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
  check_same_rows(name, a, b);
}

void Builder::check_same_rows(const std::string& name, ValueId a, ValueId b) const {
  if (graph_.values[a].axis != graph_.values[b].axis) fail("{}: the inputs' rows differ", name);
}

void Builder::check_has_all_tokens(const std::string& name, ValueId x) const {
  if (graph_.values[x].axis != Axis::kTokens) fail("{}: cannot follow select_outputs", name);
}

}  // namespace isoline::graph
