#include "engine/identity.h"

#include "base/json.h"
#include "checkpoint/content_digest.h"

namespace isoline::engine {

std::string meaning_of_config(const ModelSource& source) {
  nlohmann::json config = source.config.json();  // This kind sorts its keys.
  for (const char* label : {"_name_or_path", "transformers_version"}) config.erase(label);
  return config.dump();
}

std::vector<Trait> traits_of(const ModelSource& source, const Options& options) {
  const auto number = [](std::optional<size_t> value) {
    return value ? std::to_string(*value) : "auto";
  };
  const auto flag = [](bool is_on) { return is_on ? "on" : "off"; };
  Hasher formats;
  for (const graph::Weight& matrix : graph::matrices_of(source.model.graph)) {
    formats.add(matrix.format());
  }
  const std::string tensors = options.dummy_weights
                                  ? "dummy weights"
                                  : short_hex(checkpoint::sampled_digest(
                                        checkpoint::read_checkpoint_tensors(source.folder)));
  return {
      {"their config", short_hex(Hasher().add(meaning_of_config(source)).finish())},
      {"their checkpoint's tensors", tensors},
      {"their quantization", short_hex(formats.finish())},
      {"--dtype", std::string(name_of(source.dtype))},
      {"--kv-cache-dtype", std::string(name_of(options.kv_cache_dtype.value_or(source.dtype)))},
      {"the use of the cache's scales", flag(options.stored_cache_scales)},
      {"--activation-bits", number(options.activation_bits)},
      {"--runner", source.pooling ? "pooling" : "generate"},
      {"--pipeline-parallel-size", number(options.parallel.pipeline)},
      {"--max-model-len", number(options.max_model_len)},
      {"--max-num-seqs", number(options.max_num_seqs)},
      {"--max-num-batched-tokens", number(options.max_num_batched_tokens)},
      {"--enable-lora", flag(options.lora.enabled)},
  };
}

}  // namespace isoline::engine
