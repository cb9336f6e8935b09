#include "cli/demo/options.h"

#include <algorithm>

#include "config/device_flags.h"
#include "config/engine_flags.h"
#include "config/lora_flags.h"
#include "config/neuron_flags.h"
#include "config/parallel_flags.h"
#include "config/speculation_flags.h"
#include "config/values.h"

namespace isoline::cli::demo {
namespace {

Flags model_flags(Options& options) {
  return {
      {"--model-type", "FAMILY", "Must be the checkpoint's",
       [&](Text text) { options.model_type = text; }},
      {"--task-type", "TASK", "causal-lm",
       [](Text text) { config::parse_choice<bool>(text, {{"causal-lm", true}}); }},
      {"--torch-dtype", "TYPE", "bfloat16, float16 or float32 (default: that of the weights)",
       [&](Text text) { options.engine.dtype = config::parse_dtype(text); }},
      {"--attention-dtype", "TYPE", "Must be the same",
       [&](Text text) { options.attention_dtype = config::parse_dtype(text); }},
      {"--on-cpu", "", "The same as --device cpu",
       [&](Text) {
         options.engine.device.kind = backends::DeviceOptions::Kind::kCpu;
         options.engine.device.vendor = "cpu";
         options.engine.device.is_automatic = false;
       }},
      {"--compile-only", "", "Stop once the model is compiled and self-checked",
       [&](Text) { options.engine.compile.only = true; }},
      {"--compile-dry-run", "", "Load and self-check the checkpoint, write nothing, and stop",
       [&](Text) { options.dry_run = true; }},
  };
}

Flags generation_flags(Options& options) {
  return {
      {.names = "--prompt",
       .value = "TEXT",
       .help = "Once for each row of the batch, or once for all",
       .set = [&](Text text) { options.prompts.push_back(text); },
       .repeats = true},
      {.names = "--adapter-id",
       .value = "ID",
       .help = "Once for each prompt, or once for all (default: the base model)",
       .set = [&](Text text) { options.adapter_ids.push_back(text); },
       .repeats = true},
      {"--batch-size", "N", "Rows in the batch (default: 1)",
       [&](Text text) { options.batch_size = config::parse_size(text, 1, config::kMaxSequences); }},
      {"--seq-len", "N", "Longest prompt plus output (default: 128)",
       [&](Text text) { options.seq_len = config::parse_size(text, 2, config::kMaxLength); }},
      {"--max-context-length", "N", "Longest prompt (default: --seq-len)",
       [&](Text text) {
         options.given_max_context_length = config::parse_size(text, 1, config::kMaxLength);
       }},
      {"--max-length", "N", "Where generation stops (default: --seq-len)",
       [&](Text text) {
         options.given_max_length = config::parse_size(text, 2, config::kMaxLength);
       }},
      {"--allow-input-truncation", "", "Cut a prompt that is too long",
       [&](Text) { options.allow_input_truncation = true; }},
      {"--do-sample", "", "Sample, rather than take the likeliest token",
       [&](Text) { options.do_sample = true; }},
      {"--top-k", "N", "(default: 1)",
       [&](Text text) { options.top_k = config::parse_integer(text, -1); }},
      {"--top-p", "P", "(default: 1)",
       [&](Text text) { options.top_p = config::parse_real(text); }},
      {"--temperature", "T", "(default: 1)",
       [&](Text text) { options.temperature = config::parse_real(text); }},
  };
}

Flags evaluation_flags(Options& options) {
  return {
      {"--check-accuracy-mode", "MODE",
       "skip-accuracy-check (default), token-matching or logit-matching",
       [&](Text text) {
         if (text == "draft-logit-matching") {
           reject("{} is refused: drafts cannot change a result, so use logit-matching", text);
         }
         options.check = config::parse_choice<Check>(text, {{"skip-accuracy-check", Check::kNone},
                                                            {"token-matching", Check::kTokens},
                                                            {"logit-matching", Check::kLogits}});
       }},
      {"--num-tokens-to-check", "N", "(default: all)",
       [&](Text text) {
         options.num_tokens_to_check = config::parse_size(text, 1, config::kMaxLength);
       }},
      {"--divergence-difference-tol", "X",
       "Largest gap between two tokens that differ (default: 0.001)",
       [&](Text text) { options.tolerances.divergence_difference = config::parse_real(text); }},
      {"--tol-map", "MAP", "Tolerances by top k, such as '{5: (1e-5, 0.02)}'",
       [&](Text text) { options.tolerances.by_top_k = verify::parse_tolerance_map(text); }},
      {"--expected-outputs-path", "FILE",
       "Safetensors to match (default: the reference backend's outputs)",
       [&](Text text) { options.expected_outputs_path = text; }},
      {"--report", "FILE", "Write logit matching's errors as an HTML page",
       [&](Text text) { options.report = text; }},
      {"--benchmark", "", "Time 20 generations", [&](Text) { options.benchmark = true; }},
      {"--benchmark-report-path", "FILE", "(default: ./benchmark_report.json)",
       [&](Text text) { options.benchmark_report_path = text; }},
      {"--max-new-tokens", "N", "Tokens that the benchmark generates (default: up to --seq-len)",
       [&](Text text) {
         options.given_max_new_tokens = config::parse_size(text, 0, config::kMaxLength);
       }},
      {"--max-batch-size", "N",
       "The batch size in the benchmark's formulas (default: --batch-size)",
       [&](Text text) {
         options.max_batch_size = config::parse_size(text, 1, config::kMaxSequences);
       }},
  };
}

Flags own_flags(Options& options) {
  constexpr std::array kShared{"",  // A compiled model's defaults.
                               "--revision",
                               "--download-dir",
                               "--compiled-model-path",
                               "--skip-compile",
                               "--load-format",
                               "--tokenizer",
                               "--device",
                               "--pjrt-plugin",
                               "--program-cache",
                               "--threads",
                               "--self-check",
                               "--kv-cache-memory-bytes",
                               "--seed",
                               "--activation-bits",
                               "--distributed-timeout-seconds"};
  Flags flags = config::engine_flags(options.engine);
  std::erase_if(flags,
                [&](const Flag& flag) { return std::ranges::count(kShared, flag.name()) == 0; });
  return flags;
}

}  // namespace

Flags flags_of(Options& options) {
  options.engine.device.buckets.enabled = false;
  const Flag model{"--model-path", "FOLDER|NAME",
                   "A checkpoint or a compiled model: a folder, or a name on the Hugging Face hub",
                   [&](Text text) { options.engine.model = text; }};
  return config::join({{model},
                       own_flags(options),
                       model_flags(options),
                       generation_flags(options),
                       evaluation_flags(options),
                       options.quantization.flags(),
                       config::neuron_lora_flags(options.engine.lora),
                       config::neuron_parallel_flags(options.engine.parallel),
                       config::neuron_speculation_flags(options.engine.speculation),
                       config::bucket_flags(options.engine.device),
                       config::inert_neuron_flags()});
}

std::vector<std::string> Options::row_adapters() const {
  std::vector<std::string> names = adapter_ids;
  if (!names.empty()) names.resize(batch_size, std::string(names.front()));
  return names;
}

void Options::validate() const {
  const auto require = [](bool holds, const std::string& message) {
    if (!holds) throw UsageError(message);
  };
  require(!engine.model.empty(), "--model-path is required");
  require(!prompts.empty(), "--prompt is required");
  require(prompts.size() == 1 || prompts.size() <= batch_size,
          fmt::format("{} prompts do not fit in --batch-size {}", prompts.size(), batch_size));
  const size_t rows = prompts.size() == 1 ? batch_size : prompts.size();
  require(adapter_ids.size() <= 1 || adapter_ids.size() == rows,
          fmt::format("--adapter-id is given {} times, for {} rows", adapter_ids.size(), rows));
  require(max_length() <= seq_len,
          fmt::format("--max-length {} exceeds --seq-len {}", max_length(), seq_len));
  require(max_context_length() <= max_length(),
          fmt::format("--max-context-length {} exceeds the total length, {}", max_context_length(),
                      max_length()));
  require(!report || check == Check::kLogits,
          "--report needs --check-accuracy-mode logit-matching");
  require(!expected_outputs_path || check != Check::kNone,
          "--expected-outputs-path needs --check-accuracy-mode");
}

}  // namespace isoline::cli::demo
