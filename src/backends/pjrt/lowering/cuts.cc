#include "backends/pjrt/lowering/cuts.h"

namespace isoline::backends::pjrt {
namespace {

// More would hardly shorten a step, and take longer to compile. Hybrids repeat every four.
constexpr size_t kLayersInDecoding = 4;

// Cuts between any two neighbours that `are_apart`, and around each gather.
template <typename AreApart>
std::vector<Segment> cut(Segment all, const AreApart& are_apart) {
  std::vector<Segment> segments;
  for (size_t first = 0, end = 1; first < all.size(); ++end) {
    if (end < all.size() && !gather_in(all.subspan(end - 1)) && !gather_in(all.subspan(end)) &&
        !are_apart(*all[end - 1].nodes.back(), *all[end].nodes.back())) {
      continue;
    }
    segments.push_back(all.subspan(first, end - first));
    first = end;
  }
  return segments;
}

}  // namespace

const graph::Node* gather_in(Segment segment) {
  const graph::Node* node = segment[0].nodes[0];
  return node->as<graph::AllGather>() != nullptr ? node : nullptr;
}

Cuts::Cuts(const graph::Graph& graph)
    : groups_(graph::fuse(graph)), last_readers_(graph.values.size(), groups_.data()) {
  // What a program's text depends on.
  const auto kind_of = [&](const graph::Node& node) {
    return std::tuple(node.layer, graph.values[node.output].axis,
                      graph::is_one_of<graph::SelectOutputs, graph::PatchMerge>(node.op));
  };
  apart_ = cut(groups_, [&](const graph::Node& last, const graph::Node& next) {
    return kind_of(last) != kind_of(next) ||
           graph::is_one_of<graph::Attention, graph::GatedDelta>(last.op);
  });
  joined_ = cut(groups_, [&](const graph::Node& last, const graph::Node& next) {
    if (!last.layer || !next.layer) return kind_of(last) != kind_of(next);
    return *last.layer / kLayersInDecoding != *next.layer / kLayersInDecoding;
  });

  for (const graph::Group& group : groups_) {
    for (const graph::ValueId id : group.inputs) last_readers_[id] = &group;
  }
  last_readers_[graph.logits] = std::to_address(groups_.end());
}

}  // namespace isoline::backends::pjrt
