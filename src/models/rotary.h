#pragma once

#include "base/json_fields.h"
#include "graph/graph.h"

namespace isoline::models {

struct PositionEncoding {
  graph::Rotary rotary;
  size_t max_positions;  // Scaling may stretch it beyond max_position_embeddings.
};

// Reads the rotary settings as transformers 4 or 5 writes them.
PositionEncoding read_rotary(const JsonFields& config, size_t head_size);

}  // namespace isoline::models
