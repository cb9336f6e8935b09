#include "graph/division.h"

#include <algorithm>

#include "base/error.h"
#include "graph/op_traits.h"

namespace isoline::graph {

std::optional<HeadShape> heads_of(const Graph& graph, const Node& node) {
  if (const auto* attention = node.as<Attention>()) {
    const KvCache& cache = graph.caches[attention->cache];
    return HeadShape{attention->heads, cache.heads, cache.head_size};
  }
  if (const auto* delta = node.as<GatedDelta>()) {
    return HeadShape{delta->value_heads(), delta->key_heads, delta->value_size};
  }
  if (const auto* linear = node.as<HeadLinear>()) {
    return HeadShape{linear->matrices.size(), linear->matrices.size(), linear->output_size()};
  }
  return std::nullopt;
}

Division::Division(const Graph& graph, const Layout& layout)
    : graph_(graph), layout_(layout), readers_(readers_of(graph)), values_(graph.values.size()) {
  size_t layers = 1;
  for (const Node& node : graph.nodes) layers = std::max(layers, node.layer.value_or(0) + 1);
  if (layout.pipeline > layers) {
    fail("a pipeline of {} stages needs as many layers, and the model has {}", layout.pipeline,
         layers);
  }

  size_t stage = 0;
  for (const Node& node : graph.nodes) {
    if (node.layer) stage = *node.layer * layout.pipeline / layers;
    values_[node.output].stage = stage;
    choose_cut(node);
    for (size_t i = 0; i < node.inputs.size(); ++i) {
      Entry& input = values_[node.inputs[i]];
      const bool is_spread = input.cut != Cut::kNone && layout.tensor > 1;
      if (input.stage != stage || (is_spread && reads_whole(node, i)))
        input.gathering.insert(stage);
    }
  }
  if (graph.hidden) values_[*graph.hidden].gathering.insert(0);  // For the leader.
}

bool Division::reads_whole(const Node& node, size_t input) const {
  const size_t width = graph_.values[node.inputs[input]].width;
  if (const auto* norm = node.as<Norm>()) {
    // That of a lone key head spans its value too, but is better made twice than gathered.
    const auto takes_one_head = [&](const Node* each) {
      if (const auto* rope = each->as<Rope>()) return rope->head_size == width;
      return each->as<Attention>() != nullptr && heads_of(graph_, *each)->size == width;
    };
    return norm->weight.columns() == width &&
           std::ranges::none_of(readers_[node.output], takes_one_head);
  }
  if (node.as<Mul>() != nullptr) return input == 0 && width == 1;
  return traits_of(node.op).reads == OpTraits::Reads::kAllColumns;
}

void Division::choose_cut(const Node& node) {
  Entry& entry = values_[node.output];
  entry.shares = evenly(graph_.values[node.output].width);
  if (const auto* embedding = node.as<Embedding>()) {
    // By tokens, as the head is, so that a tied table is still held once.
    entry.shares = evenly(embedding->table.rows());
    if (layout_.tensor > 1) entry.gathering.insert(entry.stage);
  } else if (const auto* linear = node.as<Linear>()) {
    entry.cut = linear->is_router ? Cut::kNone : Cut::kAnywhere;
  } else if (node.as<Combine>() != nullptr) {
    entry.cut = Cut::kAnywhere;
  } else if (node.as<Dispatch>() != nullptr) {
    entry.cut = Cut::kFixed;
    entry.shares = evenly(matrix_of(experts_of(node.op)[0])->rows());
  } else if (const std::optional<HeadShape> heads = heads_of(graph_, node)) {
    entry.cut = Cut::kFixed;
    entry.shares = by_heads(*heads);
  } else {
    for (size_t i = 0; i < node.inputs.size(); ++i) {
      const Entry& input = values_[node.inputs[i]];
      if (reads_whole(node, i) || input.cut <= entry.cut) continue;
      entry.cut = input.cut;
      if (node.as<Slice>() != nullptr) {
        entry.cut = Cut::kAnywhere;
      } else {
        entry.shares = input.shares;
      }
    }
  }
}

Division::Shares Division::evenly(size_t width) const {
  const Range units{0, ceil_div(width, layout_.unit)};
  Shares shares{.period = width};
  for (size_t rank = 0; rank < layout_.tensor; ++rank) {
    Range& own = shares.ranges.emplace_back(units.part(rank, layout_.tensor).times(layout_.unit));
    own.count = std::min(own.count, width - own.first);
  }
  return shares;
}

// A rank has whole groups or a part of one, so its heads still divide evenly among its keys.
Division::Shares Division::by_heads(const HeadShape& shape) const {
  const size_t parts = std::min(shape.groups, layout_.tensor);
  Shares shares{.period = shape.heads * shape.size};
  for (size_t part = 0; part < parts; ++part) {
    const Range heads = Range{0, shape.groups}.part(part, parts).times(shape.per_group());
    const size_t ranks = Range{0, layout_.tensor}.part(part, parts).count;
    for (size_t rank = 0; rank < ranks; ++rank) {
      shares.ranges.push_back(heads.part(rank, ranks).times(shape.size));
    }
  }
  return shares;
}

}  // namespace isoline::graph
