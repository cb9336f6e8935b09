#include "models/decoder.h"

namespace isoline::models {

Model qwen3(const JsonFields& config, checkpoint::WeightStore& weights) {
  Decoder decoder(config);
  decoder.head_size = dimension(config, "head_dim", 128);
  decoder.qk_norm = true;
  decoder.qkv_bias = decoder.output_bias = config.get("attention_bias", false);
  decoder.windows = sliding_windows(config, decoder.layers);
  return decoder.build(weights);
}

}  // namespace isoline::models
