#include "models/decoder.h"

namespace isoline::models {

Model qwen2(const JsonFields& config, checkpoint::WeightStore& weights) {
  Decoder decoder(config);
  decoder.qkv_bias = true;
  decoder.windows = sliding_windows(config, decoder.layers);
  return decoder.build(weights);
}

}  // namespace isoline::models
