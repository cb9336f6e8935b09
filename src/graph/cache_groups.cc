#include "graph/cache_groups.h"

#include <algorithm>
#include <map>
#include <numeric>

namespace isoline::graph {

void group_caches(Graph& graph, size_t max_length) {
  std::map<std::optional<size_t>, std::vector<size_t>> by_window;
  for (const Node& node : graph.nodes) {
    if (const auto* op = node.as<Attention>()) {
      by_window[op->window < max_length ? op->window : std::nullopt].push_back(op->cache);
    }
  }
  size_t layers = 0;  // In each group.
  for (const auto& [window, caches] : by_window) layers = std::gcd(layers, caches.size());
  if (layers == 0) return;

  graph.cache_groups.clear();
  for (const auto& [window, caches] : by_window) {
    const size_t first = graph.cache_groups.size();
    const size_t count = caches.size() / layers;
    graph.cache_groups.resize(first + count, {window});
    // Dealt out in turn, so that a pipeline stage has about as many layers of each group.
    for (size_t i = 0; i < caches.size(); ++i) graph.caches[caches[i]].group = first + i % count;
  }
}

BlockLayout::BlockLayout(const Graph& graph,
                         const std::function<size_t(const KvCache&)>& room_for) {
  std::vector<size_t> used(graph.cache_groups.size());
  for (const KvCache& cache : graph.caches) {
    offsets.push_back(used[cache.group]);
    used[cache.group] += room_for(cache);
  }
  size = std::ranges::max(used);
}

}  // namespace isoline::graph
