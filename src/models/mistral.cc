#include "models/decoder.h"

namespace isoline::models {

// Also Ministral, in which only some layers have the window.
Model mistral(const JsonFields& config, checkpoint::WeightStore& weights) {
  Decoder decoder(config);
  if (!config.is_null("num_key_value_heads")) {
    decoder.kv_heads = dimension(config, "num_key_value_heads", 8);
  }
  const auto slides = layer_types(config, decoder.layers, "sliding_attention");
  for (size_t i = 0; i < decoder.layers && !config.is_null("sliding_window"); ++i) {
    if (!slides || (*slides)[i]) decoder.windows[i] = dimension(config, "sliding_window", 4096);
  }
  return decoder.build(weights);
}

}  // namespace isoline::models
