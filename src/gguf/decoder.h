#pragma once

#include "gguf/weight_names.h"

namespace isoline::gguf {

// What llama.cpp's converters do alike for models of text, undone. An architecture goes on from
// here.
class Decoder {
 public:
  explicit Decoder(Import& import);

  Json& rotary() { return config["rope_parameters"]; }
  // Gives the share of a head that is turned, where that need not be all of it.
  void read_partial_rotary();
  void read_rotary_sections();
  // Gives sliding layers a rotary of their own.
  void read_sliding_rotary();
  // Its converter pairs neighbouring rows of each query and key head, and transformers the halves.
  void unpermute_heads();
  void split_fused_attention();
  // Its converter adds 1 to the gains of every norm but this one.
  void lower_norms(std::string_view exception = {});
  // DeepSeek's, with shared experts and groups.
  void read_grouped_experts();

  Import& file;
  Json& config;
  WeightNames names = WeightNames::usual();
  size_t layers;  // Without those of an MTP head.
  size_t hidden_size;
  size_t heads;
  size_t head_size;

 private:
  void read_rotary();
  void read_experts();
};

}  // namespace isoline::gguf
