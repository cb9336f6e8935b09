#pragma once

#include "backends/interface/backend.h"
#include "backends/pjrt/lowering/numbers.h"

namespace isoline::backends::pjrt {

// The tensors that sequences keep on the device: each cache's keys and values, and then each
// recurrent state. All have a row for every block, and a spare one. A state is spread evenly over
// the blocks that it is given, so copying a block is copying a row of each.
struct Stores {
  Stores(const graph::Graph& graph, DType cache, const Capacity& capacity)
      : first_state(2 * graph.caches.size()), state_blocks(capacity.state_blocks) {
    const size_t rows = capacity.blocks + 1;
    for (const graph::KvCache& each : graph.caches) {
      const TensorType type{storage_of(cache), {rows, kBlockTokens, each.heads * each.head_size}};
      types.insert(types.end(), 2, type);
    }
    size_t state_bytes = 0;
    for (const graph::RecurrentState& state : graph.states) state_bytes += state.bytes();
    if (state_blocks == 0 && !graph.states.empty()) {
      state_blocks = types.empty() ? 1 : std::max<size_t>(ceil_div(state_bytes, block_bytes()), 1);
    }
    for (const graph::RecurrentState& state : graph.states) {
      const size_t floats = ceil_div(state.bytes() / sizeof(float), state_blocks);
      types.push_back({Element::kF32, {rows, std::max<size_t>(floats, 1)}});
    }
  }

  size_t block_bytes() const {
    size_t bytes = 0;
    for (const TensorType& type : types) bytes += type.bytes() / type.dims[0];
    return bytes;
  }

  std::vector<TensorType> types;
  size_t first_state;
  size_t state_blocks;
};

}  // namespace isoline::backends::pjrt
