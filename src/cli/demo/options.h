#pragma once

#include <optional>
#include <string>
#include <vector>

#include "cli/command.h"
#include "config/flag.h"
#include "config/neuron_quantization.h"
#include "loading/options.h"
#include "verify/logit_comparison.h"

// `isoline run`, which is NxD Inference's inference_demo.
namespace isoline::cli::demo {

enum class Check : uint8_t { kNone, kTokens, kLogits };

// Named after the flags that set them.
struct Options {
  loading::Options engine;
  config::QuantizationFlags quantization;
  std::optional<std::string> model_type;
  std::vector<std::string> prompts;
  std::vector<std::string> adapter_ids;  // One for each prompt, or one for all; or none.

  size_t batch_size = 1;
  std::optional<size_t> max_batch_size;
  size_t seq_len = 128;
  std::optional<size_t> given_max_context_length;
  std::optional<size_t> given_max_length;
  std::optional<size_t> given_max_new_tokens;
  bool allow_input_truncation = false;
  std::optional<DType> attention_dtype;
  bool dry_run = false;

  bool do_sample = false;
  int64_t top_k = 1;
  double top_p = 1;
  double temperature = 1;

  Check check = Check::kNone;
  std::optional<size_t> num_tokens_to_check;
  verify::Tolerances tolerances;
  std::optional<std::string> expected_outputs_path;
  std::optional<std::string> report;

  bool benchmark = false;
  std::string benchmark_report_path = "./benchmark_report.json";

  size_t max_context_length() const { return given_max_context_length.value_or(seq_len); }
  size_t max_length() const { return given_max_length.value_or(seq_len); }
  // Zero stands for unset, as it does upstream.
  size_t max_new_tokens() const {
    return given_max_new_tokens.value_or(seq_len - max_context_length());
  }

  // For each row of the batch; empty for the base model.
  std::vector<std::string> row_adapters() const;

  // Throws a UsageError if the flags do not go together.
  void validate() const;
};

// Each of inference_demo's flags is honoured, moot or refused.
Flags flags_of(Options& options);

}  // namespace isoline::cli::demo
