#pragma once

#include "backends/interface/backend.h"
#include "graph/division.h"

namespace isoline::measure {

// What one rank moves to decode one token, early in a sequence.
struct Traffic {
  // The step's own description, a few hundred bytes, is not counted.
  Traffic(const graph::Graph& graph, const graph::Layout& layout, size_t rank,
          const backends::Rounding& rounding);

  size_t bytes_read = 0;  // From its own memory.
  size_t exchanges = 0;
  size_t bytes_sent = 0;
};

}  // namespace isoline::measure
