#include "cli/engine_flags.h"

#include "base/json.h"
#include "base/log.h"
#include "checkpoint/safetensors.h"
#include "cli/values.h"

namespace isoline::cli {
namespace {

using Text = const std::string&;

constexpr size_t kMaxThreads = 1024;
constexpr size_t kMaxBatchedTokens = size_t{1} << 20U;
constexpr size_t kMaxCacheBytes = size_t{1} << 46U;

Flags model_flags(engine::Options& options) {
  const auto set_model = [&](Text text) {
    if (!options.model.empty()) reject("is given twice: '{}' and '{}'", options.model, text);
    options.model = text;
  };
  return {
      {"MODEL", "FOLDER|NAME", "A checkpoint folder, or a name on the Hugging Face hub", set_model},
      {"--model", "FOLDER|NAME", "The same as MODEL", set_model},
      {"--revision", "REVISION", "The branch, tag or commit on the hub (default: main)",
       [&](Text text) { options.revision = text; }},
      {"--download-dir", "FOLDER",
       "Where downloads are kept (default: the shared Hugging Face cache)",
       [&](Text text) { options.download_dir = text; }},
      {"--load-format", "FORMAT", "auto, safetensors, or dummy for random weights",
       [&](Text text) {
         options.dummy_weights =
             parse_choice<bool>(text, {{"auto", false}, {"safetensors", false}, {"dummy", true}});
       }},
      {"--tokenizer", "FOLDER|NAME", "Take the tokenizer and chat template from here",
       [&](Text text) { options.tokenizer = text; }},
      {"--chat-template", "FILE|TEXT", "Use this Jinja template instead of the model's",
       [&](Text text) { options.chat_template = text; }},
      {"--generation-config", "SOURCE",
       "Sampling defaults: auto (the model's), vllm (neutral ones), or a folder",
       [&](Text text) { options.generation_config = text; }},
      moot_flag("--trust-remote-code", "", "code in a checkpoint is never run"),
  };
}

Flags format_flags(engine::Options& options) {
  return {
      {"--dtype", "TYPE", "auto (that of the weights), bfloat16, float16 or float32",
       [&](Text text) { options.dtype = parse_dtype(text); }},
      {"-q,--quantization", "METHOD",
       "fp8, int8 or int4, to quantize at load; a quantized checkpoint needs no flag",
       [&](Text text) {
         if (text == "gguf") checkpoint::refuse_gguf("what --quantization asks for");
         options.quantization = text;
         if (text == "None" || text == "none") options.quantization.reset();
       }},
      {"--activation-bits", "N",
       "8 or 16, for the inputs of integer and FP4 weights (default: 8, unless in float32)",
       [&](Text text) {
         options.activation_bits = parse_choice<size_t>(text, {{"8", 8}, {"16", 16}});
       }},
      {"--kv-cache-dtype", "TYPE", "auto (that of --dtype), fp8, fp8_e4m3 or fp8_e5m2",
       [&](Text text) {
         options.kv_cache_dtype =
             parse_choice<std::optional<DType>>(text, {{"auto", std::nullopt},
                                                       {"fp8", DType::kE4m3},
                                                       {"fp8_e4m3", DType::kE4m3},
                                                       {"fp8_e5m2", DType::kE5m2},
                                                       {"bfloat16", DType::kBf16},
                                                       {"float16", DType::kF16}});
       }},
  };
}

// Only what is known to leave the results alone is let through.
void check_additional_config(Text text) {
  const JsonFields config(parse_json(text, "its value"), "");
  for (const std::string& key : config.keys()) {
    if (key != "override_neuron_config") config.reject(key, "is not supported");
    const auto neuron = config.require<JsonFields>(key);
    for (const std::string& setting : neuron.keys()) {
      if (setting != "async_mode") neuron.reject(setting, "is not supported");
    }
  }
  log::info("--additional-config has no effect: it only tunes Neuron's runtime");
}

Flags runtime_flags(engine::Options& options) {
  return {
      {"--device", "DEVICE", "cpu, or reference for plain and slow float32 loops",
       [&](Text text) {
         using enum engine::Device;
         options.device = parse_choice<engine::Device>(
             text, {{"auto", kCpu}, {"cpu", kCpu}, {"reference", kReference}});
       }},
      {"--threads", "N", "Compute threads (default: the physical cores that this process may use)",
       [&](Text text) { options.threads = parse_size(text, 1, kMaxThreads); }},
      {"--self-check", "DEPTH", "Check the kernels at start: quick (default), full or off",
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
      {"--max-num-batched-tokens", "N",
       fmt::format("Most tokens in a step (default: {})", options.max_num_batched_tokens),
       [&](Text text) { options.max_num_batched_tokens = parse_size(text, 1, kMaxBatchedTokens); }},
      {"--kv-cache-memory-bytes", "BYTES",
       "Size of the cache (default: half the memory left after loading)",
       [&](Text text) { options.kv_cache_memory_bytes = parse_size(text, 1, kMaxCacheBytes); }},
      {"--seed", "N", "Makes requests without a seed repeatable, given the same order of arrival",
       [&](Text text) { options.seed = parse_integer(text); }},
      {"--tensor-parallel-size", "N", "No effect: " + std::string(kOneProcess),
       [](Text text) {
         parse_size(text, 1, kMaxThreads);
         log::info("--tensor-parallel-size has no effect: {}", kOneProcess);
       }},
      {"--additional-config", "JSON",
       "No effect: only override_neuron_config's async_mode is known", check_additional_config},
      moot_flag("--enable-prefix-caching", "", "there is no prefix cache"),
      moot_flag("--no-enable-prefix-caching", "", "there is no prefix cache"),
  };
}

}  // namespace

Flags engine_flags(engine::Options& options) {
  return join({model_flags(options), format_flags(options), runtime_flags(options)});
}

void require_model(const engine::Options& options) {
  if (options.model.empty()) throw UsageError("name a model: a folder, or a name on the hub");
}

std::optional<DType> parse_dtype(const std::string& text) {
  return parse_choice<std::optional<DType>>(text, {{"auto", std::nullopt},
                                                   {"bfloat16", DType::kBf16},
                                                   {"float16", DType::kF16},
                                                   {"half", DType::kF16},
                                                   {"float32", DType::kF32},
                                                   {"float", DType::kF32}});
}

Flag moot_flag(const std::string& name, std::string value, const std::string& reason) {
  return {name, std::move(value), "No effect: " + reason,
          [name, reason, said = false](Text) mutable {
            if (!std::exchange(said, true)) log::info("{} has no effect: {}", name, reason);
          }};
}

Flag refused_flag(const std::string& name, std::string value, const std::string& reason) {
  return {name, std::move(value), "Refused: " + reason,
          [reason](Text) { reject("is refused: {}", reason); }};
}

Flags join(std::initializer_list<Flags> tables) {
  Flags flags;
  for (const Flags& table : tables) flags.insert(flags.end(), table.begin(), table.end());
  return flags;
}

}  // namespace isoline::cli
