#pragma once

#include "base/json_fields.h"
#include "graph/graph.h"

namespace isoline::models {

// LongRoPE's frequencies for a context beyond the trained one.
struct LongContext {
  std::vector<float> frequencies;
  size_t max_positions;
};

struct PositionEncoding {
  graph::Rotary rotary;
  size_t max_positions;  // Scaling may stretch it beyond max_position_embeddings.
  std::optional<LongContext> long_context;
};

// The settings that only some families have, with their defaults. The others refuse them.
struct RotaryStyle {
  std::optional<double> share;   // Of a head, that is turned.
  std::vector<size_t> sections;  // How many frequencies follow time, rows and columns.
  double theta = 10'000;         // Llama 2's configs predate the key.
};

// Reads the rotary settings as transformers 4 or 5 writes them.
PositionEncoding read_rotary(const JsonFields& config, size_t head_size, const RotaryStyle& style);

// A vision tower's: half the frequencies follow a patch's row, and the same again its column.
graph::Rotary read_axial_rotary(const JsonFields& config, size_t head_size);

}  // namespace isoline::models
