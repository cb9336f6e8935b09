#include "backends/sharded/whole_trace.h"

#include <algorithm>
#include <bit>
#include <cmath>

namespace isoline::backends::sharded {
namespace {

bool same_bits(float a, float b) {
  return std::bit_cast<uint32_t>(a) == std::bit_cast<uint32_t>(b) ||
         (std::isnan(a) && std::isnan(b));
}

// How far two ranks' copies of a row may differ. A compiler may sum a channel in another order
// where it has another place in the share, and that can turn a later rounding.
float leeway_of(std::span<const float> row, const Rounding& rounding) {
  if (rounding.keeps_bits) return 0;
  float largest = 0;
  for (const float element : row) {
    if (std::isfinite(element)) largest = std::max(largest, std::abs(element));
  }
  return largest * (rounding.operands == DType::kF32 ? 0x1p-16F : 0x1p-8F);
}

}  // namespace

void WholeTrace::record(const graph::Shard& shard, const Trace& trace, collective::Writer& out) {
  for (const graph::ValueId output : trace.group.outputs) {
    const auto& [value, columns] = shard.origins[output];
    if (columns) out.put(value).put_all(*columns).put_all(trace.read(output).values());
  }
}

WholeTrace::WholeTrace(const graph::Graph& graph, std::span<const graph::Group> groups,
                       const Rounding& rounding, std::string_view kernel, const Observer& observer)
    : graph_(graph),
      unshown_(groups),
      rounding_(rounding),
      kernel_(kernel),
      observer_(observer),
      readers_(graph::readers_of(graph)) {}

void WholeTrace::add(std::span<const collective::Bytes> records) {
  for (size_t rank = 0; rank < records.size(); ++rank) {
    for (collective::Reader in(records[rank]); !in.empty();) add_share(rank, in);
  }
  const auto is_complete = [&](graph::ValueId value) {
    return partials_.contains(value) && partials_[value].missing == 0;
  };
  while (!unshown_.empty() && std::ranges::all_of(unshown_[0].outputs, is_complete)) show_next();
}

void WholeTrace::finish() const {
  if (!unshown_.empty()) fail("the ranks together did not make {}", unshown_[0].nodes[0]->name);
}

void WholeTrace::add_share(size_t rank, collective::Reader& in) {
  const auto value = in.get<graph::ValueId>();
  const std::span<const size_t> columns = in.get_all<size_t>();
  const std::span<const float> share = in.get_all<float>();
  const size_t width = graph_.values.at(value).width;
  const size_t rows = share.size() / columns.size();
  Partial& whole = partials_[value];
  if (whole.makers.empty()) {
    whole.values = Matrix(rows, width);
    whole.makers.assign(width, kNobody);
    whole.missing = width;
    whole.reads_left = readers_[value].size();
  }

  // A share is rounded only on its way to the others.
  const bool rounds = graph::only_feeds_matmuls(value, readers_[value]);
  for (size_t row = 0; row < rows; ++row) {
    const float leeway = leeway_of(share.subspan(row * columns.size(), columns.size()), rounding_);
    for (size_t i = 0; i < columns.size(); ++i) {
      const float made = share[row * columns.size() + i];
      const float element = rounds ? round_to(rounding_.traced_operands(), made) : made;
      float& known = whole.values.row(row)[columns[i]];
      const bool agrees = same_bits(known, element) || std::abs(known - element) < leeway;
      if (whole.makers[columns[i]] != kNobody && !agrees) {
        fail("ranks {} and {} disagree on {}: channel {} is {} and {}", whole.makers[columns[i]],
             rank, std::ranges::find(graph_.nodes, value, &graph::Node::output)->name, columns[i],
             known, element);
      }
      known = element;
    }
  }
  for (const size_t column : columns) {
    if (whole.makers[column] != kNobody) continue;
    whole.makers[column] = rank;
    --whole.missing;
  }
}

void WholeTrace::show_next() {
  const graph::Group& group = unshown_[0];
  unshown_ = unshown_.subspan(1);
  observer_({graph_, group, kernel_, [&](graph::ValueId id) { return partials_.at(id).values; }});
  for (const graph::Node* node : group.nodes) {
    for (const graph::ValueId input : node->inputs) {
      const auto found = partials_.find(input);
      if (found != partials_.end() && --found->second.reads_left == 0) partials_.erase(found);
    }
  }
}

}  // namespace isoline::backends::sharded
