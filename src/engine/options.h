#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "base/dtype.h"
#include "graph/quantize.h"
#include "verify/self_check_depth.h"

namespace isoline::engine {

enum class Device : uint8_t { kCpu, kReference };

// Named after the flags that set them. What is left empty is chosen to suit the model and machine.
struct Options {
  std::string model;  // A folder, or a name on the hub.
  std::string revision = "main";
  std::optional<std::string> download_dir;
  std::optional<std::string> tokenizer;
  std::optional<std::string> chat_template;  // A file, or the text itself.
  std::string generation_config = "auto";    // Or "vllm" to ignore it, or a folder.
  bool dummy_weights = false;

  Device device = Device::kCpu;
  std::optional<DType> dtype;
  std::optional<std::string> quantization;  // fp8, int8, int4, or the checkpoint's own method.
  std::optional<graph::Recipe> recipe;      // In place of a name.
  std::optional<size_t> activation_bits;
  std::optional<DType> kv_cache_dtype;
  bool stored_cache_scales = true;
  std::optional<size_t> threads;
  verify::Depth self_check = verify::Depth::kQuick;

  std::optional<size_t> max_model_len;
  size_t max_num_seqs = 256;
  size_t max_num_batched_tokens = 512;
  std::optional<size_t> kv_cache_memory_bytes;
  int64_t max_logprobs = 20;  // -1 for no limit.
  std::optional<int64_t> seed;
};

}  // namespace isoline::engine
