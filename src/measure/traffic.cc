#include "measure/traffic.h"

#include "graph/select_early.h"
#include "graph/shard.h"
#include "measure/workload.h"

namespace isoline::measure {

Traffic::Traffic(const graph::Graph& graph, const graph::Layout& layout, size_t rank,
                 const backends::Rounding& rounding) {
  const auto add = [&](Range from, Range to, size_t bytes) {
    if (from.contains(rank) || to.contains(rank)) ++exchanges;
    if (from.contains(rank)) bytes_sent += bytes * (to.count - (to.contains(rank) ? 1 : 0));
  };
  const graph::Graph shard = graph::shard(graph::select_early(graph), layout, rank).graph;
  bytes_read =
      static_cast<size_t>(Cost(shard, rounding, {Workload::Phase::kDecode, 1, 0, 1}).bytes);
  add({0, 1}, {0, layout.ranks()}, 0);
  for (const graph::Node& node : shard.nodes) {
    const auto* gather = node.as<graph::AllGather>();
    if (gather == nullptr) continue;
    size_t width = node.inputs.empty() ? 0 : shard.values[node.inputs[0]].width;
    if (gather->by_token) width /= gather->from.count;  // On average.
    add(gather->from, gather->to,
        width * size_of(gather->feeds_matmuls ? rounding.operands : DType::kF32));
  }
  add(layout.stage(layout.pipeline - 1), {0, 1}, shard.values[shard.logits].width * sizeof(float));
}

}  // namespace isoline::measure
