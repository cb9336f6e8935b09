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
  double latent_gain = 1;  // What YaRN multiplies the scores of latent attention by.
  std::optional<graph::PositionEmbedding> query_gains;  // Llama 4's, which grow with the position.
};

// The settings that only some families have, with their defaults. The others refuse them.
struct RotaryStyle {
  std::optional<double> share;   // Of a head, that is turned.
  std::vector<size_t> sections;  // How many frequencies follow time, rows and columns.
  double theta = 10'000;         // Llama 2's configs predate the key.
  bool has_query_gains = false;
  bool stretches = true;  // If not, max_position_embeddings allows for the scaling already.
};

// Reads the rotary settings as transformers 4 or 5 writes them.
PositionEncoding read_rotary(const JsonFields& config, size_t head_size, const RotaryStyle& style);

// For a family whose default is the scaling of one published model, which is not to be guessed.
void require_rotary(const JsonFields& config);

// The config as one type of layer sees it, in a family whose types differ in their rotary settings.
// transformers 4 kept that type's theta under `theta_key`.
JsonFields for_layer_type(const JsonFields& config, bool slides, const char* theta_key,
                          double theta);

// A vision tower's: half the frequencies follow a patch's row, and the same again its column.
graph::Rotary read_axial_rotary(const JsonFields& config, size_t head_size, double theta = 10'000);

}  // namespace isoline::models
