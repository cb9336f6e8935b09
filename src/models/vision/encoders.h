#pragma once

#include "checkpoint/weight_store.h"
#include "models/encoder.h"

// The encoders of the families that take images and no video.
namespace isoline::models::vision {

// `config` is the whole one, and `output_size` the language model's hidden size.
using EncoderBuilder = std::shared_ptr<const Encoder>(const JsonFields& config,
                                                      checkpoint::WeightStore& weights,
                                                      size_t output_size);

EncoderBuilder gemma3_encoder, gemma4_encoder, gemma4_patch_embedder, idefics3_encoder;

}  // namespace isoline::models::vision
