#include "backends/interface/patch_step.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/random.h"

namespace isoline::backends {
namespace {

size_t patches_per_token(const graph::Graph& tower) {
  const auto joins = [](const graph::Node& node) {
    return node.as<graph::PatchMerge>() != nullptr;
  };
  return std::get<graph::PatchMerge>(std::ranges::find_if(tower.nodes, joins)->op).count;
}

}  // namespace

Capacity PatchStep::capacity_for(const graph::Graph& tower, size_t tokens) {
  const size_t patches = tokens * patches_per_token(tower);
  return {.tokens = patches, .outputs = tokens, .blocks = ceil_div(patches, kBlockTokens)};
}

PatchStep::PatchStep(const graph::Graph& tower, size_t rows, size_t columns,
                     const LoadedAdapter* adapter) {
  const Capacity size = capacity_for(tower, rows * columns);
  const size_t count = patches_per_token(tower);
  const auto side = static_cast<size_t>(std::sqrt(count));
  features_ = Matrix(size.tokens, feature_width(tower));
  blocks_.resize(size.blocks);
  std::iota(blocks_.begin(), blocks_.end(), 0);
  step_.add(std::vector<TokenId>(size.tokens), 0, blocks_, 0, adapter);
  for (size_t patch = 0; patch < size.tokens; ++patch) {
    const size_t token = patch / count;
    if (patch % count == 0) step_.outputs.push_back(patch);
    step_.features.push_back(features(patch).data());
    step_.coordinates.push_back(
        {0, token / columns * side + patch % count / side, token % columns * side + patch % side});
  }
}

void PatchStep::fill_at_random() {
  const RandomStream random(0);
  const std::span<float> values = features_.values();
  for (size_t i = 0; i < values.size(); ++i) {
    values[i] = static_cast<float>(2 * random.uniform(i) - 1);
  }
}

}  // namespace isoline::backends
