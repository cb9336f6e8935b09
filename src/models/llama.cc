#include "models/decoder.h"

namespace isoline::models {

Model llama(const JsonFields& config, checkpoint::WeightStore& weights) {
  // Llama has no window. Other engines disagree on whether to honour one that a config names.
  const size_t positions = dimension(config, "max_position_embeddings");
  if (config.get("sliding_window", positions) < positions) {
    config.reject("sliding_window", "has no defined meaning for the llama family");
  }
  Decoder decoder(config);
  decoder.qkv_bias = decoder.output_bias = config.get("attention_bias", false);
  decoder.mlp_bias = config.get("mlp_bias", false);
  return decoder.build(weights);
}

}  // namespace isoline::models
