#include "config/engine_flags.h"

#include "backends/interface/step.h"
#include "base/json.h"
#include "base/log.h"
#include "config/compiled_flags.h"
#include "config/device_flags.h"
#include "config/fleet_flags.h"
#include "config/lora_flags.h"
#include "config/media_flags.h"
#include "config/neuron_flags.h"
#include "config/parallel_flags.h"
#include "config/speculation_flags.h"
#include "config/values.h"
#include "config/vllm_flags.h"

namespace isoline::config {
namespace {

constexpr size_t kMaxBatchedTokens = size_t{1} << 20U;
constexpr size_t kMaxCacheBytes = size_t{1} << 46U;

void read_logging_config(Text text) {
  const JsonFields config = JsonFields::parse(text, "has a value that");
  config.allow_only({"formatter", "log_level"});
  if (parse_choice<bool>(config.get<std::string>("formatter", "text"),
                         {{"text", false}, {"json", true}}))
    log::use_json();
  if (const auto level = config.get<std::string>("log_level"))
    log::set_threshold(parse_log_level(*level));
}

Flags model_flags(loading::Options& options) {
  const auto set_model = [&](Text text) {
    if (!options.model.empty()) reject("is given twice: '{}' and '{}'", options.model, text);
    options.model = text;
  };
  return {
      {"MODEL", "FOLDER|NAME",
       "A checkpoint or a compiled model: a folder, a GGUF file, or a name on the hub", set_model},
      {"--model", "FOLDER|NAME", "The same as MODEL", set_model},
      {"--revision", "REVISION", "The branch, tag or commit on the hub (default: main)",
       [&](Text text) { options.revision = text; }},
      {"--hf-token", "TOKEN", "For the hub (default: HF_TOKEN, or the saved one)",
       [](Text text) {
         ::setenv("HF_TOKEN", text.c_str(), 1);
         ::unsetenv("HF_HUB_DISABLE_IMPLICIT_TOKEN");  // This one is explicit.
       }},
      {"--download-dir", "FOLDER",
       "Where downloads are kept (default: the shared Hugging Face cache)",
       [&](Text text) { options.download_dir = text; }},
      {"--logging-config", "JSON", R"('{"formatter": "json"}' logs each line as a JSON object)",
       read_logging_config},
      {"--log-level", "LEVEL", "info, warning or error (default: VLLM_LOGGING_LEVEL, or info)",
       [](Text text) { log::set_threshold(parse_log_level(text)); }},
      saved_defaults(options),
      {"--load-format", "FORMAT",
       "auto or another of vLLM's ways to read safetensors or GGUF; or dummy for random weights",
       [&](Text text) {
         options.dummy_weights = parse_choice<bool>(text, {{"auto", false},
                                                           {"safetensors", false},
                                                           {"dummy", true},
                                                           {"gguf", false},
                                                           {"hf", false},
                                                           {"fastsafetensors", false},
                                                           {"instanttensor", false},
                                                           {"runai_streamer", false}});
       }},
      {"--tokenizer", "FOLDER|NAME", "Take the tokenizer and chat template from here",
       [&](Text text) { options.tokenizer = text; }},
      {"--tokenizer-revision", "REVISION", "Its revision on the hub",
       [&](Text text) { options.tokenizer_revision = text; }},
      switch_flag("--skip-tokenizer-init", "Take and give only token ids",
                  options.skip_tokenizer_init),
      {"--chat-template", "FILE|TEXT", "Use this Jinja template instead of the model's",
       [&](Text text) { options.chat_template = text; }},
      switch_flag("--allow-special-tokens-in-messages",
                  "Read special tokens typed into messages and tools as tokens, and not as text",
                  options.special_tokens_in_messages),
      {"--generation-config", "SOURCE",
       "Sampling defaults: auto (the model's), vllm (neutral ones), or a folder",
       [&](Text text) { options.generation_config = text; }},
      {"--override-generation-config", "JSON",
       R"(Changes to those, such as '{"temperature": 0.6}')",
       [&](Text text) { options.override_generation_config = parse_object(text); }},
  };
}

Flags meaning_flags(loading::Options& options) {
  const auto override_key = [&](const char* key) {
    return [&, key](Text text) {
      Json value = parse_json(text, "has a value that");
      options.hf_overrides =
          to_text(JsonFields::parse(options.hf_overrides, "").with(key, std::move(value)).json());
    };
  };
  const auto set_task = [&](Text text) {
    const auto pooling = parse_choice<std::optional<bool>>(text, {{"auto", std::nullopt},
                                                                  {"none", std::nullopt},
                                                                  {"generate", false},
                                                                  {"pooling", true},
                                                                  {"embed", true},
                                                                  {"score", true},
                                                                  {"embedding", true}});
    if (pooling) options.pooling = pooling;
  };
  return {
      {"--hf-overrides", "JSON", "Changes to config.json",
       [&](Text text) { options.hf_overrides = parse_object(text); }},
      {"--rope-scaling", "JSON", "The same, for that key", override_key("rope_scaling")},
      {"--rope-theta", "X", "Likewise", override_key("rope_theta")},
      {"--task,--runner", "TASK", "auto (default), generate, or pooling, embed or score", set_task},
      {"--convert", "TASK", "The same", set_task},
      {"--override-pooler-config,--pooler-config", "JSON",
       "pooling_type (ALL, CLS, LAST, MEAN or STEP), step_tag_id, and use_activation to normalize",
       [&](Text text) { options.pooler_config = parse_object(text); }},
  };
}

Flags format_flags(loading::Options& options) {
  return {
      {"--dtype", "TYPE", "auto (that of the weights), bfloat16, float16 or float32",
       [&](Text text) { options.dtype = parse_dtype(text); }},
      {"-q,--quantization", "METHOD",
       "fp8, int8 or int4, to quantize at load; a quantized checkpoint needs no flag",
       [&](Text text) {
         options.quantization = text == "fp8_per_channel" ? "fp8" : text;
         if (text == "None" || text == "none" || text == "gguf") options.quantization.reset();
       }},
      {"--activation-bits", "N",
       "8 or 16, for the inputs of integer and FP4 weights (default: 8, unless in float32)",
       [&](Text text) {
         options.activation_bits = parse_choice<size_t>(text, {{"8", 8}, {"16", 16}});
       }},
      {"--kv-cache-dtype", "TYPE",
       "auto (that of --dtype), or the same by name, fp8, fp8_e4m3, fp8_e5m2, or on the CPU int8 "
       "(int8_per_token_head)",
       [&](Text text) {
         options.kv_cache_dtype =
             parse_choice<std::optional<DType>>(text, {{"auto", std::nullopt},
                                                       {"fp8", DType::kE4m3},
                                                       {"fp8_e4m3", DType::kE4m3},
                                                       {"fp8_e5m2", DType::kE5m2},
                                                       {"int8", DType::kInt8},
                                                       {"int8_per_token_head", DType::kInt8},
                                                       {"bfloat16", DType::kBf16},
                                                       {"float16", DType::kF16}});
       }},
      switch_flag("--kv-cache-scales",
                  "An FP8 cache uses the checkpoint's scales (default; --no-kv-cache-scales casts "
                  "directly)",
                  options.stored_cache_scales),
  };
}

// They come last in the table, since vllm-neuron lets them win over the flags.
Flags plugin_flags(loading::Options& options) {
  return {
      {"--override-neuron-config", "JSON",
       "NxD Inference's settings: each is honoured, without effect, or refused",
       [&](Text text) {
         apply_neuron_config(JsonFields(parse_json(text, "has a value that"), ""), options);
       }},
      {"--additional-config", "JSON",
       "The same under override_neuron_config, and max_prompt_length",
       [&](Text text) {
         const JsonFields config(parse_json(text, "has a value that"), "");
         config.allow_only({"override_neuron_config", "max_prompt_length"});
         if (const auto length = config.get<size_t>("max_prompt_length"))
           options.max_prompt_length = length;
         if (const auto neuron = config.get<JsonFields>("override_neuron_config"))
           apply_neuron_config(*neuron, options);
       }},
  };
}

Flags cache_flags(loading::Options& options) {
  return {
      {"--kv-cache-memory,--kv-cache-memory-bytes", "BYTES",
       "Size of the cache (default on the CPU: what --max-num-seqs can fill, up to half the memory "
       "left after loading)",
       [&](Text text) { options.kv_cache_memory_bytes = parse_size(text, 1, kMaxCacheBytes); }},
      {"--device-memory-utilization,--gpu-memory-utilization", "SHARE",
       "Size the cache so that the process stays within this share of the GPU's memory (default: "
       "0.9), or of the machine's or container's",
       [&](Text text) {
         options.memory_utilization = parse_real(text);
         if (*options.memory_utilization <= 0 || *options.memory_utilization > 1)
           reject("must be above 0 and at most 1, not {}", text);
       }},
      {"--num-gpu-blocks-override", "N", "Size of the cache, in blocks of --block-size tokens",
       [&](Text text) { options.num_blocks_override = parse_size(text, 1, kMaxLength); }},
      switch_flag("--enable-prefix-caching",
                  "Reuse the prefixes that prompts share (default; --no-enable-prefix-caching "
                  "turns it off)",
                  options.enable_prefix_caching),
      switch_flag("--disable-hybrid-kv-cache-manager",
                  "Let sliding-window layers keep their whole history in the cache",
                  options.disable_hybrid_kv_cache_manager),
      {"--block-size", "N", "Prefixes are reused in multiples of this many tokens (default: 16)",
       [&](Text text) {
         options.block_size = parse_size(text, 1, kMaxSequences);
         if (backends::kBlockTokens % options.block_size != 0 &&
             options.block_size % backends::kBlockTokens != 0) {
           reject("must divide {} or be a multiple of it, not {}", backends::kBlockTokens, text);
         }
       }},
  };
}

Flags runtime_flags(loading::Options& options) {
  return {
      {"--threads", "N",
       "Compute threads, which its ranks share (default: the physical cores that this process may "
       "use)",
       [&](Text text) { options.threads = parse_size(text, 1, kMaxThreads); }},
      {"--self-check", "DEPTH",
       "Check the kernels at start, and each adapter: quick (default), full or off",
       [&](Text text) {
         using enum verify::Depth;
         options.self_check =
             parse_choice<verify::Depth>(text, {{"quick", kQuick}, {"full", kFull}, {"off", kOff}});
       }},
      {"--max-model-len", "N",
       "Longest prompt plus reply (default: auto, the model's own if it fits)",
       [&](Text text) {
         options.max_model_len.reset();
         if (text != "auto" && text != "-1") {
           options.max_model_len = parse_size(text, 2, kMaxLength);
         }
       }},
      {"--max-num-seqs", "N",
       fmt::format("Most sequences in a step (default: {})", options.max_num_seqs),
       [&](Text text) { options.max_num_seqs = parse_size(text, 1, kMaxSequences); }},
      {"--max-num-batched-tokens", "N", "Most tokens in a step (default: 512, or 4096 on a GPU)",
       [&](Text text) { options.max_num_batched_tokens = parse_size(text, 1, kMaxBatchedTokens); }},
      {"--async-scheduling", "",
       "Plan each step while the one before it runs (default on a GPU; --no-async-scheduling turns "
       "it off)",
       [&](Text) { options.async_scheduling = true; }, [&] { options.async_scheduling = false; }},
      {"--long-prefill-token-threshold", "N",
       "Most tokens of one prompt in a step that others could share (default: 0, for no limit)",
       [&](Text text) { options.long_prefill_token_threshold = parse_size(text, 0, kMaxLength); }},
      {"--scheduling-policy", "POLICY",
       "fcfs (default), or priority to let a request's lower priority go first",
       [&](Text text) {
         options.schedule_by_priority =
             parse_choice<bool>(text, {{"fcfs", false}, {"priority", true}});
       }},
      {"--seed", "N", "Makes requests without a seed repeatable, given the same order of arrival",
       [&](Text text) { options.seed = parse_integer(text); }},
  };
}

}  // namespace

Flags engine_flags(loading::Options& options) {
  return join({model_flags(options), compile_flags(options), meaning_flags(options),
               format_flags(options), device_flags(options), runtime_flags(options),
               vllm_parallel_flags(options.parallel), cache_flags(options), fleet_flags(options),
               vllm_lora_flags(options.lora), media_flags(options.media),
               vllm_speculation_flags(options.speculation), plugin_flags(options),
               inert_engine_flags()});
}

void read_log_level() {
  from_variable("VLLM_LOGGING_LEVEL",
                [](Text level) { log::set_threshold(parse_log_level(level)); });
}

void require_model(loading::Options& options) {
  if (options.model.empty())
    throw UsageError("name a model: a folder, a GGUF file or a name on the hub");
  settle_lora(options.lora);
  check_speculation(options);
}

std::optional<DType> parse_dtype(const std::string& text) {
  return parse_choice<std::optional<DType>>(text, {{"auto", std::nullopt},
                                                   {"bfloat16", DType::kBf16},
                                                   {"float16", DType::kF16},
                                                   {"half", DType::kF16},
                                                   {"float32", DType::kF32},
                                                   {"float", DType::kF32}});
}

}  // namespace isoline::config
