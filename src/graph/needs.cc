#include "graph/needs.h"

#include <algorithm>
#include <ranges>

#include "graph/op_traits.h"

namespace isoline::graph {
namespace {

// All of each run of `size` columns that has any of these.
Columns whole_runs(const Columns& columns, size_t size) {
  Columns result;
  for (const size_t column : columns) {
    if (!result.empty() && result.back() >= column) continue;
    for (size_t i = 0; i < size; ++i) result.push_back(column / size * size + i);
  }
  return result;
}

// Those columns below `width` that are at one of these places within their period.
Columns in_every_period(const Columns& places, size_t period, size_t width) {
  std::vector<bool> wanted(period, false);
  for (const size_t place : places) wanted[place % period] = true;
  Columns result;
  for (size_t column = 0; column < width; ++column) {
    if (wanted[column % period]) result.push_back(column);
  }
  return result;
}

Range runs_covering(Range range, size_t size) {
  return {range.first / size, ceil_div(range.end(), size) - range.first / size};
}

}  // namespace

Heads::Heads(const HeadShape& shape, const Columns& columns)
    : heads(runs_covering({columns.front(), columns.back() + 1 - columns.front()}, shape.size)),
      groups(runs_covering(heads, shape.per_group())) {
  if (groups.count > 1) heads = groups.times(shape.per_group());
}

Needs::Needs(const Graph& graph, const Division& division, size_t stage, size_t place)
    : graph_(graph), division_(division), stage_(stage), place_(place), made_(graph.values.size()) {
  for (const Node& node : graph.nodes) {
    if (node.as<Embedding>() != nullptr) embeddings_.insert(node.output);
  }
  for (const Node& node : std::views::reverse(graph.nodes)) {
    const ValueId value = node.output;
    if (value == graph.logits || !division.stages_gathering(value).empty()) {
      add(value, share_of(value));
    }
    if (made_[value].empty()) continue;
    made_[value] = widened(node, made_[value]);
    for (size_t i = 0; i < node.inputs.size(); ++i) {
      const Columns columns = taken(node, i);
      if (!comes_gathered(node.inputs[i], columns)) add(node.inputs[i], columns);
    }
  }
}

Columns Needs::share_of(ValueId value) const {
  if (division_.stage_of(value) != stage_ || embeddings_.contains(value)) return {};
  const auto& [ranges, period] = division_.shares_of(value);
  return in_every_period(columns_in(ranges[place_]), period, graph_.values[value].width);
}

Columns Needs::taken(const Node& node, size_t input) const {
  if (division_.reads_whole(node, input)) return all_of(node.inputs[input]);
  Columns columns = made_[node.output];
  if (const auto* slice = node.as<Slice>()) {
    for (size_t& column : columns) column = slice->source_of(column);
  }
  const std::optional<HeadShape> shape = heads_of(graph_, node);
  if (!shape) return columns;

  const Heads own(*shape, columns);
  const bool by_group = node.as<Attention>() != nullptr ? input > 0 : input < 2;
  const size_t size =
      graph_.values[node.inputs[input]].width / (by_group ? shape->groups : shape->heads);
  return columns_in((by_group ? own.groups : own.heads).times(size));
}

// A rank's own share will do for the residual. It will not for a matmul, even if it is the whole
// value, since only gathering rounds it.
bool Needs::comes_gathered(ValueId value, const Columns& columns) const {
  return division_.stages_gathering(value).contains(stage_) &&
         (columns != share_of(value) || only_feeds_matmuls(value, division_.readers(value)));
}

void Needs::add(ValueId value, const Columns& columns) {
  Columns both;
  std::ranges::set_union(made_[value], columns, std::back_inserter(both));
  made_[value] = std::move(both);
}

// An op may be unable to make some columns without others.
Columns Needs::widened(const Node& node, const Columns& columns) const {
  if (const auto* norm = node.as<Norm>()) return whole_runs(columns, norm->weight.columns());
  if (const auto* rope = node.as<Rope>()) return whole_runs(columns, rope->head_size);
  if (const std::optional<HeadShape> shape = heads_of(graph_, node)) {
    return columns_in(Heads(*shape, columns).heads.times(shape->size));
  }
  if (node.as<Dispatch>() != nullptr) {
    return in_every_period(columns, matrix_of(experts_of(node.op)[0])->rows(),
                           graph_.values[node.output].width);
  }
  return traits_of(node.op).is_indivisible ? all_of(node.output) : columns;
}

}  // namespace isoline::graph
