// Qwen3-Next and Qwen3.5, in which most layers have Gated DeltaNet in place of attention.

#include "base/error.h"
#include "models/decoder.h"

namespace isoline::models {
namespace {

Decoder hybrid(const JsonFields& outer, checkpoint::WeightStore& weights) {
  Decoder decoder(outer);
  const JsonFields& config = decoder.config;
  decoder.head_size = dimension(config, "head_dim", 256);
  decoder.qk_norm = decoder.gated_attention = true;
  if (!config.get("attn_output_gate", true)) config.reject("attn_output_gate", "must be true");
  decoder.qkv_bias = decoder.output_bias = config.get("attention_bias", false);
  decoder.norm_offset = 1;
  decoder.rotary.share = 0.25;
  decoder.delta_net.emplace(config, decoder.layers);
  decoder.with_mtp_head = outer.get(kWantsMtpHead, false);
  if (!decoder.with_mtp_head) {
    weights.set_aside("mtp", "it is for speculation");
  } else if (!weights.is_dummy() && !weights.has_prefix("mtp.")) {
    fail(
        "speculation by mtp needs the mtp tensors, which this model lacks: transformers drops them "
        "when it saves, and so does compiling without this flag");
  }
  return decoder;
}

MoE& add_moe(Decoder& decoder) {
  MoE& moe = decoder.moe.emplace(decoder.config, decoder.layers);
  moe.shared_width = dimension(decoder.config, "shared_expert_intermediate_size");
  return moe;
}

Decoder qwen3_5_decoder(const JsonFields& config, checkpoint::WeightStore& weights) {
  Decoder decoder = hybrid(config, weights);
  decoder.rotary.sections = {11, 11, 10};
  decoder.tower = {.deep_stack = false, .start_token = 248'053};
  return decoder;
}

}  // namespace

Model qwen3_next(const JsonFields& config, checkpoint::WeightStore& weights) {
  Decoder decoder = hybrid(config, weights);
  decoder.delta_net->interleaved = true;
  MoE& moe = add_moe(decoder);
  moe.renormalize = config.get("norm_topk_prob", true);
  moe.read_dense_layers(config);
  return decoder.build(weights);
}

Model qwen3_5(const JsonFields& config, checkpoint::WeightStore& weights) {
  return qwen3_5_decoder(config, weights).build(weights);
}

Model qwen3_5_moe(const JsonFields& config, checkpoint::WeightStore& weights) {
  Decoder decoder = qwen3_5_decoder(config, weights);
  add_moe(decoder);
  return decoder.build(weights);
}

}  // namespace isoline::models
