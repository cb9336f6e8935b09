#include "backends/cuda/side_branch.h"

#include <algorithm>
#include <optional>
#include <span>

namespace isoline::backends::cuda {
namespace {

using Groups = std::span<const graph::Group>;

template <typename Op>
bool starts_with(const graph::Group& group) {
  return group.nodes[0]->as<Op>() != nullptr;
}

bool makes(Groups groups, graph::ValueId value) {
  return std::ranges::any_of(groups, [&](const auto& group) { return group.producer(value); });
}

bool reads_from(Groups readers, Groups makers) {
  return std::ranges::any_of(readers, [&](const graph::Group& reader) {
    return std::ranges::any_of(reader.inputs, [&](auto value) { return makes(makers, value); });
  });
}

// The branch is what lies between a router and the first of its dispatches.
std::optional<SideBranch> branch_after(size_t router, Groups all) {
  const auto route = all.begin() + static_cast<ptrdiff_t>(router);
  const auto after_fork =
      std::find_if(std::reverse_iterator(route), all.rend(), starts_with<graph::Linear>).base();
  const auto dispatch = std::find_if(route, all.end(), starts_with<graph::Dispatch>);
  const auto combine = std::find_if(dispatch, all.end(), starts_with<graph::Combine>);
  if (after_fork == all.begin() || combine == all.end()) return std::nullopt;

  const Groups side(route + 1, dispatch);
  if (std::ranges::none_of(side, starts_with<graph::Linear>) ||
      reads_from(side, {after_fork, route + 1}) || reads_from({dispatch, combine}, side) ||
      makes(side, combine->nodes[0]->inputs[0])) {
    return std::nullopt;
  }
  return SideBranch{static_cast<size_t>(after_fork - all.begin()) - 1,
                    {router + 1, side.size()},
                    static_cast<size_t>(combine - all.begin())};
}

}  // namespace

std::vector<SideBranch> find_side_branches(const std::vector<graph::Group>& groups) {
  std::vector<SideBranch> branches;
  for (size_t i = 0; i < groups.size(); ++i) {
    if (!starts_with<graph::TopKRouter>(groups[i])) continue;
    if (const std::optional<SideBranch> branch = branch_after(i, groups)) {
      branches.push_back(*branch);
    }
  }
  return branches;
}

}  // namespace isoline::backends::cuda
