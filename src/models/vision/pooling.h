#pragma once

#include "models/blocks/network.h"

namespace isoline::models::vision {

// The mean of each square of patches, `side` to a side.
inline ValueId average_pool(Network& net, const std::string& name, ValueId x, size_t side) {
  const size_t count = side * side;
  const ValueId all = net.graph.patch_merge(name + ".join", x, {count});
  ValueId sum = net.part(name + ".0", all, 0, count);
  for (size_t i = 1; i < count; ++i) {
    const std::string own = name + "." + std::to_string(i);
    sum = net.graph.add(own + ".sum", sum, net.part(own, all, i, count));
  }
  return net.scale(name, sum, 1 / static_cast<double>(count));
}

}  // namespace isoline::models::vision
