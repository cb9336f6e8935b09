#include "config/compiled_flags.h"

#include <fmt/format.h>

#include <algorithm>

#include "artifact/manifest.h"
#include "base/environment.h"
#include "base/json.h"
#include "base/log.h"
#include "config/engine_flags.h"
#include "config/values.h"
#include "loading/executor/device_choice.h"
#include "loading/model/model_source.h"

namespace isoline::config {
namespace {

using Value = std::optional<std::string>;

constexpr const char* kTrueText = "true";
constexpr const char* kFalseText = "false";

template <typename T>
Value number(std::optional<T> value) {
  return value ? Value(std::to_string(*value)) : std::nullopt;
}

// A folder's generation_config.json becomes the model's own, whose max_new_tokens is no cap.
std::string generation_overrides(const loading::Options& options) {
  if (options.has_own_generation_config()) return options.override_generation_config;
  const auto given = JsonFields::parse(options.override_generation_config, "");
  const auto file = JsonFields::read(options.generation_config + "/generation_config.json");
  constexpr const char* kCap = "max_new_tokens";
  if (given.has(kCap) || !file.has(kCap)) return options.override_generation_config;
  return to_text(given.with(kCap, *file.find(kCap)).json());
}

// Every flag that can be saved, with the value that gives these options.
std::map<std::string, Value> spell_out(const loading::Options& options) {
  const auto on = [](bool is_on) { return is_on ? kTrueText : kFalseText; };
  const auto type = [](std::optional<DType> dtype) {
    return dtype && is_8_bit(*dtype) ? Value(name_of(*dtype)) : std::nullopt;
  };
  const auto list = [](const std::vector<size_t>& sizes) {
    return fmt::format("{}", fmt::join(sizes, " "));
  };
  const backends::pjrt::BucketSettings& buckets = options.device.buckets;
  const loading::LoraOptions& lora = options.lora;
  const loading::MediaOptions& media = options.media;
  return {
      {"--activation-bits", number(options.activation_bits)},
      {"--kv-cache-dtype", type(options.kv_cache_dtype)},
      {"--kv-cache-scales", on(options.stored_cache_scales)},
      {"--max-model-len", number(options.max_model_len)},
      {"--max-num-seqs", std::to_string(options.max_num_seqs)},
      {"--max-num-batched-tokens", number(options.max_num_batched_tokens)},
      {"--additional-config",
       options.max_prompt_length
           ? Value(fmt::format(R"({{"max_prompt_length": {}}})", *options.max_prompt_length))
           : std::nullopt},
      {"--enable-prefix-caching", on(options.enable_prefix_caching)},
      {"--block-size", std::to_string(options.block_size)},
      {"--scheduling-policy", options.schedule_by_priority ? "priority" : "fcfs"},
      {"--seed", number(options.seed)},
      {"--skip-tokenizer-init", on(options.skip_tokenizer_init)},
      {"--generation-config", options.generation_config == "vllm" ? "vllm" : "auto"},
      {"--override-generation-config", generation_overrides(options)},
      {"--pooler-config", options.pooler_config},
      {"--enable-bucketing", on(buckets.enabled)},
      {"--context-encoding-buckets", list(buckets.prefill)},
      {"--token-generation-buckets", list(buckets.contexts)},
      {"--vision-buckets", list(buckets.patches)},
      {"--tkg-batch-size", number(buckets.decode_batch)},
      {"--enable-lora", on(lora.enabled)},
      {"--max-loras", std::to_string(lora.per_step())},
      {"--max-cpu-loras",
       lora.resident() > lora.per_step() ? Value(std::to_string(lora.resident())) : std::nullopt},
      {"--max-lora-rank", std::to_string(lora.max_rank)},
      {"--language-model-only", on(media.language_model_only)},
      {"--limit-mm-per-prompt",
       fmt::format(R"({{"image": {}, "video": {}}})", media.max_images, media.max_videos)},
      {"--mm-processor-kwargs", media.processor_kwargs},
      {"--media-io-kwargs", media.io_kwargs},
  };
}

void apply_defaults(const loading::Defaults& defaults, loading::Options& options) {
  const auto known = spell_out({});
  const Flags flags = engine_flags(options);
  for (const auto& [name, value] : defaults) {
    if (!known.contains(name)) fail("{} sets {}, which no compiled model may", options.model, name);
    const Flag& flag = *std::ranges::find(flags, name, &Flag::name);
    try {
      // It holds nothing else, and other keys can name files.
      if (name == "--additional-config")
        JsonFields::parse(value, "").allow_only({"max_prompt_length"});
      flag.value.empty() && value == kFalseText ? flag.unset() : flag.set(value);
    } catch (const InputError& error) {
      fail("{} has a default that is refused: {} {}", options.model, name, error.what());
    }
    log::info("the compiled model's default: {} {}", name, value);
  }
}

}  // namespace

loading::Defaults defaults_to_save(const loading::Options& options) {
  const auto usual = spell_out({});
  loading::Defaults defaults;
  for (const auto& [name, value] : spell_out(options)) {
    if (value && value != usual.at(name)) defaults[name] = *value;
  }
  return defaults;
}

Flag saved_defaults(loading::Options& options) {
  const auto take = [&](Text /*nothing*/) {
    const auto folder =
        checkpoint::find_compiled(options.model, loading::wanted_of(options.model, options));
    const auto manifest = folder ? artifact::Manifest::read(*folder) : std::nullopt;
    if (!manifest) return;
    apply_defaults(manifest->defaults, options);
    for (size_t i = 0; i < manifest->adapters.size(); ++i) {
      loading::AdapterSource& adapter = options.lora.adapters.emplace_back();
      adapter.name = manifest->adapters[i];
      adapter.path = *folder / artifact::adapter_folder(i);
      adapter.any_rank = adapter.is_default = true;
      if (adapter.name.empty() || adapter.name.size() > loading::kMaxAdapterNameBytes) {
        fail("{} gives an adapter no name, or too long a one", options.model);
      }
    }
  };
  return {.set = take};
}

Flags compile_flags(loading::Options& options) {
  loading::CompileOptions& compile = options.compile;
  return {
      {"--compiled-model-path", "FOLDER",
       "Use the compiled model there if it matches, and else compile into it (default: "
       "NEURON_COMPILED_ARTIFACTS)",
       [&](Text text) {
         if (!text.empty()) compile.folder = text;
       }},
      switch_flag("--skip-compile", "Stop rather than compile into it", compile.skip),
      {"--safetensors-load-strategy", "STRATEGY",
       "For a compiled model: lazy maps its weights, and eager copies them (default: lazy, unless "
       "there are several NUMA nodes)",
       [&](Text text) {
         options.map_weights = parse_choice<bool>(
             text, {{"lazy", true}, {"prefetch", true}, {"eager", false}, {"torchao", false}});
       }},
  };
}

void prepare_model(loading::Options& options, bool own_batch) {
  loading::choose_device(options);
  loading::CompileOptions& compile = options.compile;
  if (!compile.folder) compile.folder = environment({"NEURON_COMPILED_ARTIFACTS"});
  if (compile.skip && !compile.folder) log::info("--skip-compile has no effect without a folder");
  if (compile.folder) {
    loading::Defaults defaults = defaults_to_save(options);
    if (own_batch) defaults.erase("--max-num-seqs");
    loading::use_compiled_folder(options, defaults);
  }
  loading::prefer_gpu(options);
}

}  // namespace isoline::config
