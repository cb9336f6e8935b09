#pragma once

#include "backends/cpu/backend.h"

namespace isoline::test {

// With room for one sequence of `length` tokens and its recurrent state, `chunk` tokens to a step.
inline backends::cpu::Options sized_for(const graph::Graph& graph, backends::cpu::Options options,
                                        size_t length, size_t chunk) {
  options.capacity = {chunk, chunk};
  options.capacity.state_blocks = backends::cpu::footprint(graph, options).state_blocks;
  options.capacity.blocks = options.capacity.blocks_for(length);
  return options;
}

}  // namespace isoline::test
