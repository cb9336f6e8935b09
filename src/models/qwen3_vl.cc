#include "models/decoder.h"

namespace isoline::models {
namespace {

Decoder qwen3_vl_decoder(const JsonFields& config) {
  Decoder decoder(config);
  decoder.qk_norm = true;
  decoder.qkv_bias = decoder.output_bias = decoder.config.get("attention_bias", false);
  decoder.rotary = {.sections = {24, 20, 20}, .theta = 500'000};
  decoder.tower = {.deep_stack = true, .start_token = 151'652};
  return decoder;
}

}  // namespace

Model qwen3_vl(const JsonFields& config, checkpoint::WeightStore& weights) {
  Decoder decoder = qwen3_vl_decoder(config);
  decoder.head_size = dimension(decoder.config, "head_dim", 128);
  return decoder.build(weights);
}

Model qwen3_vl_moe(const JsonFields& config, checkpoint::WeightStore& weights) {
  Decoder decoder = qwen3_vl_decoder(config);
  decoder.moe.emplace(decoder.config, decoder.layers).read_dense_layers(decoder.config);
  return decoder.build(weights);
}

}  // namespace isoline::models
