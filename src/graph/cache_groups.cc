#include "graph/cache_groups.h"

#include <algorithm>
#include <map>
#include <set>

#include "base/arithmetic.h"

namespace isoline::graph {
namespace {

// The caches that have one window and one width.
struct CacheKind {
  std::optional<size_t> window;
  size_t width;
  std::vector<size_t> caches;

  size_t groups_within(size_t block_width) const {
    return ceil_div(caches.size(), block_width / width);
  }
};

std::vector<CacheKind> kinds_of(const Graph& graph, size_t max_length) {
  std::map<std::pair<std::optional<size_t>, size_t>, std::set<size_t>> found;
  for (const Node& node : graph.nodes) {
    const auto* op = node.as<Attention>();
    if (op == nullptr) continue;
    const KvCache& cache = graph.caches[op->cache];
    const bool slides = op->causal && op->window < max_length;
    found[{slides ? op->window : std::nullopt, cache.heads * cache.head_size}].insert(op->cache);
  }
  std::vector<CacheKind> kinds;
  kinds.reserve(found.size());
  for (const auto& [key, caches] : found) {
    kinds.push_back({key.first, key.second, {caches.begin(), caches.end()}});
  }
  return kinds;
}

// The one with which the longest sequence takes the least memory, and of those the widest.
size_t best_block_width(const std::vector<CacheKind>& kinds, size_t max_length) {
  const size_t least = std::ranges::max(kinds, {}, &CacheKind::width).width;
  std::set<size_t, std::greater<>> widths;
  for (const CacheKind& kind : kinds) {
    for (size_t layers = 1; layers <= kind.caches.size(); ++layers) {
      widths.insert(std::max(layers * kind.width, least));
    }
  }
  return std::ranges::min(widths, {}, [&](size_t width) {
    double total = 0;
    for (const CacheKind& kind : kinds) {
      total += static_cast<double>(kind.groups_within(width) * width) *
               static_cast<double>(kind.window.value_or(max_length));
    }
    return total;
  });
}

}  // namespace

void group_caches(Graph& graph, size_t max_length) {
  const std::vector<CacheKind> kinds = kinds_of(graph, max_length);
  if (std::ranges::none_of(kinds, [](const CacheKind& kind) { return kind.window.has_value(); }))
    return;
  const size_t block_width = best_block_width(kinds, max_length);

  graph.cache_groups.clear();
  for (const CacheKind& kind : kinds) {
    const std::vector<size_t>& caches = kind.caches;
    const size_t first = graph.cache_groups.size();
    const size_t count = kind.groups_within(block_width);
    graph.cache_groups.resize(first + count, {kind.window});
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
