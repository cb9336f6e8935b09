#pragma once

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <optional>
#include <set>
#include <string>

#include "backends/registry/registry.h"
#include "base/dtype.h"
#include "graph/quantize.h"
#include "media/fetch.h"
#include "verify/self_check_depth.h"

namespace isoline::loading {

inline constexpr size_t kMaxAdapterNameBytes = 256;

struct AdapterSource {
  std::string name;
  std::string path;                   // A folder, or a name on the hub.
  std::optional<std::string> parent;  // What the list of models says that it adapts.
  bool any_rank = false;
  bool is_default = false;  // From a compiled model; a given adapter of its name wins.
};

struct LoraOptions {
  bool enabled = false;
  std::vector<AdapterSource> adapters;
  size_t max_rank = 16;
  size_t max_loras = 1;
  std::optional<size_t> max_cpu_loras;
  size_t least_per_step = 0;  // Lower bounds for per_step() and resident().
  size_t least_resident = 0;

  size_t per_step() const { return std::max(max_loras, least_per_step); }
  size_t resident() const { return std::max(per_step(), max_cpu_loras.value_or(least_resident)); }
};

struct MediaOptions {
  bool language_model_only = false;
  size_t max_images = 999;  // In one prompt.
  size_t max_videos = 999;
  std::string processor_kwargs = "{}";  // Both kwargs are JSON objects.
  std::string io_kwargs = "{}";
  size_t cache_bytes = size_t{256} << 20U;
  media::FetchRules fetch;
  std::chrono::seconds image_timeout{5};
  std::chrono::seconds video_timeout{30};

  bool wants_encoder() const { return !language_model_only && (max_images > 0 || max_videos > 0); }
};

struct ParallelOptions {
  static constexpr size_t kMaxReplicas = 256;

  std::optional<size_t> tensor;
  size_t pipeline = 1;
  size_t data = 1;
  std::chrono::seconds timeout{30};
  // vLLM's ways to reach other machines. Only a launcher does that here.
  size_t nodes = 1;
  bool is_extra_node = false;
  bool names_ray = false;
  bool ignores_launcher = false;
};

struct CompileOptions {
  std::optional<std::string> folder;  // Where the compiled model is, or is to be.
  bool skip = false;
  bool only = false;
};

struct SpeculationOptions {
  enum class Method : uint8_t { kNone, kNgram, kDraftModel, kMtp };
  static constexpr size_t kMaxDrafts = 64;

  Method method = Method::kNgram;
  std::optional<size_t> drafts;  // The most, for one sequence in one step.
  bool adaptive = true;          // Else always the most.
  size_t shortest_match = 2;
  size_t longest_match = 8;  // Of matches this long, the latest is taken.
  // The draft model.
  std::string model;
  std::string revision = "main";
  std::optional<std::string> quantization;

  size_t most_drafts() const { return drafts.value_or(method == Method::kNgram ? 16 : 4); }
};

// Where cached prefixes go, beyond the device's own memory.
struct OffloadOptions {
  size_t host_bytes = 0;
  std::optional<std::string> folder;
  size_t folder_bytes = size_t{32} << 30U;
};

// As in vLLM's --kv-events-config.
struct KvEventsOptions {
  std::optional<std::string> endpoint;  // Else port 5557, on loopback.
  std::optional<std::string> replay_endpoint;
  std::string topic;
  size_t buffer_steps = 10'000;
  int32_t hwm = 100'000;
};

// What is reported as a token's logprob.
struct LogprobsMode {
  bool processed = false;  // After penalties, temperature, top-k and the rest.
  bool as_logits = false;
};

// Named after the flags that set them. What is left empty is chosen to suit the model and machine.
struct Options {
  std::string model;  // A folder, or a name on the hub.
  std::string revision = "main";
  std::optional<std::string> download_dir;
  std::optional<std::string> tokenizer;
  std::optional<std::string> chat_template;  // A file, or the text itself.
  bool special_tokens_in_messages = false;
  std::string generation_config = "auto";  // Or "vllm" to ignore it, or a folder.
  bool dummy_weights = false;
  CompileOptions compile;
  std::optional<bool> map_weights;  // Of a compiled model.
  bool may_outgrow_memory = false;  // Mapped weights then come from the disk in every step.

  backends::DeviceOptions device;
  std::optional<DType> dtype;
  std::optional<std::string> quantization;  // fp8, int8, int4, or the checkpoint's own method.
  std::optional<graph::Recipe> recipe;      // In place of a name.
  std::optional<size_t> activation_bits;
  size_t cpu_moe_layers = 0;
  std::optional<DType> kv_cache_dtype;
  bool stored_cache_scales = true;
  std::optional<size_t> threads;
  ParallelOptions parallel;
  verify::Depth self_check = verify::Depth::kQuick;

  std::optional<size_t> max_model_len;
  size_t max_num_seqs = 256;
  std::optional<size_t> max_num_batched_tokens;
  std::optional<bool> async_scheduling;
  std::optional<size_t> kv_cache_memory_bytes;
  int64_t max_logprobs = 20;  // -1 for no limit.
  std::optional<int64_t> seed;

  std::optional<std::string> tokenizer_revision;
  bool skip_tokenizer_init = false;
  // JSON objects.
  std::string hf_overrides = "{}";
  std::string override_generation_config = "{}";
  std::string pooler_config = "{}";
  std::optional<bool> pooling;  // Whether the model embeds, rather than generates.
  LogprobsMode logprobs_mode;

  std::optional<double> memory_utilization;  // The process's share of all memory.
  std::optional<size_t> num_blocks_override;
  std::optional<size_t> max_prompt_length;
  bool disable_hybrid_kv_cache_manager = false;
  bool enable_prefix_caching = true;
  size_t block_size = 16;  // The unit in which prefixes are reused.
  bool schedule_by_priority = false;
  size_t long_prefill_token_threshold = 0;    // None.
  std::optional<size_t> max_num_queued_reqs;  // Waiting or running.
  std::optional<size_t> max_num_queued_tokens;
  LoraOptions lora;
  MediaOptions media;
  SpeculationOptions speculation;
  OffloadOptions offload;
  std::optional<KvEventsOptions> kv_events;
  bool enable_sleep_mode = false;
  bool wants_fingerprint = false;

  backends::DeviceTraits device_traits() const { return make_device(device)->traits(); }
  size_t step_tokens() const {
    return max_num_batched_tokens.value_or(device_traits().step_tokens);
  }
  std::optional<double> memory_share() const {
    return memory_utilization ? memory_utilization : device_traits().memory_share;
  }
  bool overlaps_steps() const { return async_scheduling.value_or(device_traits().overlaps_steps); }
  // On a device that does not keep the bits, speculation would change the replies.
  bool speculates_by(SpeculationOptions::Method method) const {
    return speculation.method == method && device_traits().keeps_bits;
  }
  bool has_own_generation_config() const {
    return generation_config == "auto" || generation_config == "vllm";
  }
};

}  // namespace isoline::loading
