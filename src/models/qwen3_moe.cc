#include "models/decoder.h"

namespace isoline::models {

Model qwen3_moe(const JsonFields& config, checkpoint::WeightStore& weights) {
  Decoder decoder(config);
  decoder.qk_norm = true;
  decoder.qkv_bias = decoder.output_bias = config.get("attention_bias", false);
  // Unlike in Qwen3, a window holds for every layer.
  decoder.windows.assign(decoder.layers, sliding_window(config));
  MoE& moe = decoder.moe.emplace(config, decoder.layers);
  moe.renormalize = config.get("norm_topk_prob", false);
  moe.read_dense_layers(config);
  return decoder.build(weights);
}

}  // namespace isoline::models
