#include "graph/shard.h"

#include <fmt/core.h>

#include <algorithm>
#include <map>

#include "base/error.h"
#include "base/overloaded.h"
#include "graph/needs.h"

namespace isoline::graph {
namespace {

using checkpoint::Selection;

Selection selection_of(Columns columns) { return std::make_shared<Columns>(std::move(columns)); }

std::vector<float> elements_of(const std::vector<float>& all, const Columns& wanted) {
  std::vector<float> some;
  for (size_t i = 0; i < wanted.size() && !all.empty(); ++i) some.push_back(all[wanted[i]]);
  return some;
}

// The slice that gives the `wanted` columns of a value that holds the `held` ones.
Slice slice_for(const std::string& name, const Columns& held, const Columns& wanted) {
  Columns places;
  for (const size_t column : wanted) {
    places.push_back(std::ranges::lower_bound(held, column) - held.begin());
  }
  Slice slice{held.size(), places[0], 1};
  while (slice.count < places.size() && places[slice.count] == slice.first + slice.count) {
    ++slice.count;
  }
  if (slice.count < places.size()) slice.period = places[slice.count] - slice.first;

  size_t column = 0;
  const auto is_next = [&](size_t place) { return place == slice.source_of(column++); };
  if (held.size() * slice.count != places.size() * slice.period ||
      !std::ranges::all_of(places, is_next)) {
    fail("{}: a rank's columns of its input are not evenly spaced", name);
  }
  return slice;
}

// Keeps some output channels of a linear, or some tokens of an embedding, in any of their forms.
void keep_rows(std::optional<LowRank>& low_rank, const Selection& rows, bool are_tokens) {
  if (!low_rank) return;
  if (are_tokens) {
    low_rank->down = low_rank->down.select_rows(rows);
  } else {
    low_rank->up = low_rank->up.select_rows(rows);
    low_rank->gains = elements_of(low_rank->gains, *rows);
  }
}

Linear narrowed(Linear op, const Selection& channels) {
  op.weight = op.weight.select_rows(channels);
  if (op.bias) op.bias = op.bias->select_elements(channels);
  keep_rows(op.low_rank, channels, false);
  return op;
}

// Writes out one rank's graph, node by node.
class Sharder {
 public:
  Sharder(const Graph& whole, const Layout& layout, size_t rank)
      : whole_(whole),
        layout_(layout),
        division_(whole, layout),
        needs_(whole, division_, rank / layout.tensor, rank % layout.tensor),
        stage_(rank / layout.tensor),
        place_(rank % layout.tensor) {}

  Shard run() {
    result_.graph.cache_groups = whole_.cache_groups;
    for (const Node& node : whole_.nodes) {
      if (node.as<Embedding>() != nullptr) {
        add_embedding(node);
      } else if (!needs_.made(node.output).empty()) {
        add_node(node);
      }
      for (const size_t stage : division_.stages_gathering(node.output)) add_gather(node, stage);
    }
    const Columns logits = needs_.share_of(whole_.logits);
    result_.graph.logits = logits.empty() ? add_value({Axis::kOutputs, 0}, {})
                                          : take(whole_.nodes.back(), whole_.logits, logits);
    if (whole_.hidden && stage_ == 0) result_.graph.hidden = gathered_.at(*whole_.hidden);
    return std::move(result_);
  }

 private:
  void add_embedding(const Node& node) {
    const Range tokens = division_.shares_of(node.output).ranges[place_];
    if (division_.stage_of(node.output) != stage_ || tokens.count == 0) return;
    Embedding op = std::get<Embedding>(node.op);
    const Selection rows = selection_of(columns_in(tokens));
    op.table = op.table.select_rows(rows);
    op.first_token = tokens.first;
    keep_rows(op.low_rank, rows, true);
    made_[node.output] = append(node, node.name, std::move(op), {}, whole_.values[node.output],
                                layout_.tensor == 1 ? all_of(node.output) : Shard::Origin());
  }

  void add_node(const Node& node) {
    const Columns& columns = needs_.made(node.output);
    std::vector<ValueId> inputs;
    for (size_t i = 0; i < node.inputs.size(); ++i) {
      const Columns wanted = needs_.taken(node, i);
      inputs.push_back(node.as<Slice>() != nullptr ? source_of(node.inputs[i], wanted).first
                                                   : take(node, node.inputs[i], wanted));
    }
    made_[node.output] = append(node, node.name, narrow(node, columns), std::move(inputs),
                                {whole_.values[node.output].axis, columns.size()},
                                {node.output, selection_of(columns)});
  }

  Op narrow(const Node& node, const Columns& columns) {
    const Overloaded visitor{
        [&](const Linear& op) -> Op { return narrowed(op, selection_of(columns)); },
        [&](HeadLinear op) -> Op {
          const Range own = heads_in(node).heads;
          op.matrices = {op.matrices.data() + own.first, op.matrices.data() + own.end()};
          return op;
        },
        [&](const Slice& /*op*/) -> Op {
          const Columns wanted = needs_.taken(node, 0);
          return slice_for(node.name, source_of(node.inputs[0], wanted).second, wanted);
        },
        [&](const Attention& op) -> Op { return narrow_attention(op, heads_in(node)); },
        [&](const GatedDelta& op) -> Op { return narrow_delta(op, heads_in(node)); },
        [&](const Convolution& op) -> Op {
          result_.graph.states.push_back({1, op.taps.columns() - 1, columns.size()});
          return Convolution{result_.graph.states.size() - 1,
                             op.taps.select_rows(selection_of(columns))};
        },
        [&](const auto& /*other*/) { return narrow_experts(node, columns); },
    };
    return std::visit(visitor, node.op);
  }

  Heads heads_in(const Node& node) const {
    return Heads(*heads_of(whole_, node), needs_.made(node.output));
  }

  Attention narrow_attention(Attention op, const Heads& own) {
    const auto [entry, is_new] = caches_.try_emplace(op.cache, result_.graph.caches.size());
    if (is_new) {
      const KvCache& all = whole_.caches[op.cache];
      const Columns heads = columns_in(own.groups);
      KvCache& cache = result_.graph.caches.emplace_back(KvCache{heads.size(), all.head_size});
      cache.group = all.group;
      cache.is_latent = all.is_latent;
      cache.scales.keys = elements_of(all.scales.keys, heads);
      cache.scales.values = elements_of(all.scales.values, heads);
    }
    op.cache = entry->second;
    op.heads = own.heads.count;
    if (op.sinks) op.sinks = op.sinks->select_elements(selection_of(columns_in(own.heads)));
    return op;
  }

  GatedDelta narrow_delta(GatedDelta op, const Heads& own) {
    const Selection heads = selection_of(columns_in(own.heads));
    op.state = result_.graph.states.size();
    op.key_heads = own.groups.count;
    op.log_rates = op.log_rates.select_elements(heads);
    op.step_biases = op.step_biases.select_elements(heads);
    result_.graph.states.push_back({own.heads.count, op.key_size, op.value_size});
    return op;
  }

  Op narrow_experts(const Node& node, const Columns& columns) {
    if (experts_of(node.op).empty()) return node.op;
    const size_t width = matrix_of(experts_of(node.op)[0])->rows();
    const Selection channels =
        selection_of({columns.begin(), std::ranges::lower_bound(columns, width)});
    return with_experts(node.op, [&](Node& expert) {
      expert.op = narrowed(std::get<Linear>(expert.op), channels);
      expert.output = add_value({whole_.values[expert.output].axis, channels->size()},
                                {expert.output, channels});
    });
  }

  void add_gather(const Node& node, size_t stage) {
    const ValueId value = node.output;
    const Division::Shares& shares = division_.shares_of(value);
    const AllGather op{.from = layout_.stage(division_.stage_of(value)),
                       .to = layout_.stage(stage),
                       .shares = shares.ranges,
                       .period = shares.period,
                       .by_token = node.as<Embedding>() != nullptr,
                       .feeds_matmuls = only_feeds_matmuls(value, division_.readers(value))};
    std::vector<ValueId> inputs;
    if (op.by_token && made_.contains(value)) inputs = {made_[value]};
    if (const Columns own = needs_.share_of(value); !own.empty()) {
      inputs = {keep(node, made_.at(value), needs_.made(value), own)};
    }
    const bool receives = stage == stage_;
    const ValueId whole =
        append(node, node.name + ".gather", op, std::move(inputs),
               {whole_.values[value].axis, receives ? whole_.values[value].width : 0},
               receives && op.by_token ? all_of(value) : Shard::Origin());
    if (receives) gathered_[value] = whole;
  }

  // The rank's value in which these columns are to be found, and all that it holds.
  std::pair<ValueId, Columns> source_of(ValueId value, const Columns& wanted) const {
    if (needs_.comes_gathered(value, wanted)) return {gathered_.at(value), *all_of(value).columns};
    return {made_.at(value), needs_.made(value)};
  }

  // A value of just these columns.
  ValueId take(const Node& reader, ValueId value, const Columns& wanted) {
    const auto [source, held] = source_of(value, wanted);
    return keep(reader, source, held, wanted);
  }

  ValueId keep(const Node& reader, ValueId source, const Columns& held, const Columns& wanted) {
    if (held == wanted) return source;
    return append(reader, reader.name + ".share", slice_for(reader.name, held, wanted), {source},
                  {result_.graph.values[source].axis, wanted.size()}, {});
  }

  Shard::Origin all_of(ValueId value) const {
    return {value, selection_of(columns_in({0, whole_.values[value].width}))};
  }

  ValueId add_value(Value value, Shard::Origin origin) {
    result_.graph.values.push_back(value);
    result_.origins.push_back(std::move(origin));
    return result_.origins.size() - 1;
  }

  ValueId append(const Node& beside, std::string name, Op op, std::vector<ValueId> inputs,
                 Value value, Shard::Origin origin) {
    const ValueId id = add_value(value, std::move(origin));
    result_.graph.nodes.push_back(
        {std::move(name), std::move(op), std::move(inputs), id, beside.layer});
    return id;
  }

  const Graph& whole_;
  Layout layout_;
  Division division_;
  Needs needs_;
  size_t stage_;
  size_t place_;  // Among the stage's ranks.
  Shard result_;
  // These go from the whole graph's numbers to the shard's.
  std::map<ValueId, ValueId> made_;
  std::map<ValueId, ValueId> gathered_;
  std::map<size_t, size_t> caches_;
};

}  // namespace

Adapter Shard::share_of(const Adapter& adapter) const {
  Adapter share;
  for (const Node* node : all_nodes(graph)) {
    const LoraDelta* whole = adapter.find(*node);
    if (whole == nullptr) continue;
    LoraDelta& delta = share.deltas[node->name] = *whole;
    if (matrix_of(*node) == nullptr) continue;
    const auto* embedding = node->as<Embedding>();
    const Selection rows =
        embedding != nullptr
            ? selection_of(columns_in({embedding->first_token, embedding->table.rows()}))
            : origins[node->output].columns;
    if (delta.weight) delta.weight = delta.weight->select_rows(rows);
    if (delta.bias) delta.bias = delta.bias->select_elements(rows);
    keep_rows(delta.low_rank, rows, embedding != nullptr);
  }
  return share;
}

Shard shard(const Graph& graph, const Layout& layout, size_t rank) {
  return Sharder(graph, layout, rank).run();
}

}  // namespace isoline::graph
