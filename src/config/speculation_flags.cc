#include "config/speculation_flags.h"

#include <algorithm>

#include "base/json.h"
#include "config/values.h"

namespace isoline::config {
namespace {

using loading::SpeculationOptions;
using enum SpeculationOptions::Method;

constexpr size_t kLongestMatch = 64;

// vLLM's other keys. They tune how drafts are made, which cannot change a reply.
constexpr std::array kMootSpeculationKeys{"attention_backend",
                                          "code_revision",
                                          "disable_by_batch_size",
                                          "disable_logprobs",
                                          "disable_padded_drafter_batch",
                                          "draft_sample_method",
                                          "draft_tensor_parallel_size",
                                          "enable_adaptive_verification",
                                          "enforce_eager",
                                          "kv_cache_dtype",
                                          "max_model_len",
                                          "moe_backend",
                                          "num_speculative_tokens_per_batch_size",
                                          "parallel_drafting",
                                          "rejection_sample_method",
                                          "suffix_decoding_max_cached_requests",
                                          "suffix_decoding_max_spec_factor",
                                          "suffix_decoding_max_tree_depth",
                                          "suffix_decoding_min_token_prob",
                                          "use_local_argmax_reduction"};

void set_method(SpeculationOptions& options, Text name) {
  if (name.starts_with("eagle") || name == "medusa" || name == "suffix" || name == "dflash") {
    log::warning("speculation by {} is not implemented; ngram is used, with the same replies",
                 name);
    options.method = kNgram;
    return;
  }
  options.method = parse_choice<SpeculationOptions::Method>(name, {{"ngram", kNgram},
                                                                   {"draft_model", kDraftModel},
                                                                   {"mtp", kMtp},
                                                                   {"none", kNone},
                                                                   {"ngram_gpu", kNgram},
                                                                   {"qwen3_5_mtp", kMtp},
                                                                   {"qwen3_next_mtp", kMtp}});
}

// A method that is named as well comes later, and wins.
void set_model(SpeculationOptions& options, Text model) {
  const bool names_method = model == "ngram" || model == "[ngram]";
  options.method = names_method ? kNgram : kDraftModel;
  if (!names_method) options.model = model;
}

void set_drafts(SpeculationOptions& options, Text count) {
  options.drafts = parse_size(count, 1, SpeculationOptions::kMaxDrafts);
}

void apply_config(SpeculationOptions& options, const JsonFields& config) {
  std::vector<std::string> known(kMootSpeculationKeys.begin(), kMootSpeculationKeys.end());
  const auto read = [&](const char* key, const std::function<void(Text)>& set) {
    known.emplace_back(key);
    const Json* value = config.find(key);
    if (value == nullptr) return;
    try {
      set(value->is_string() ? value->get<std::string>() : to_text(*value));
    } catch (const InputError& error) {
      config.reject(key, error.what());
    }
  };
  read("model", std::bind_front(set_model, std::ref(options)));
  read("method", std::bind_front(set_method, std::ref(options)));
  read("num_speculative_tokens", std::bind_front(set_drafts, std::ref(options)));
  read("revision", [&](Text text) { options.revision = text; });
  read("quantization", [&](Text text) { options.quantization = text; });
  read("adaptive", [&](Text text) {
    options.adaptive = parse_choice<bool>(text, {{"true", true}, {"false", false}});
  });
  read("prompt_lookup_max", [&](Text text) {
    options.longest_match = parse_size(text, 1, kLongestMatch);
    options.shortest_match = std::min(options.shortest_match, options.longest_match);
  });
  read("prompt_lookup_min", [&](Text text) {
    options.shortest_match = parse_size(
        text, 1, config.has("prompt_lookup_max") ? options.longest_match : kLongestMatch);
    options.longest_match = std::max(options.shortest_match, options.longest_match);
  });
  for (const std::string& key : config.keys()) {
    if (std::ranges::count(known, key) == 0) {
      config.reject(key, "is not a setting" + suggestion(key, known));
    }
    if (std::ranges::count(kMootSpeculationKeys, key) > 0) {
      note_no_effect("--speculative-config." + key, "drafts cannot change a reply");
    }
  }
}

}  // namespace

Flags vllm_speculation_flags(SpeculationOptions& options) {
  return {
      {"-sc,--speculative-config", "JSON",
       "method (ngram, the default; draft_model, mtp or none), model, num_speculative_tokens",
       [&](Text text) { apply_config(options, {parse_json(text, "has a value that"), ""}); }},
      {"--speculative-model,--spec-model", "FOLDER|NAME", "The same as its model",
       [&](Text text) { set_model(options, text); }},
      {"--spec-method", "METHOD", "The same as its method",
       [&](Text text) { set_method(options, text); }},
      {"--num-speculative-tokens,--spec-tokens", "N", "The same as its num_speculative_tokens",
       [&](Text text) { set_drafts(options, text); }},
  };
}

Flags neuron_speculation_flags(SpeculationOptions& options) {
  return {
      {"--draft-model-path", "FOLDER|NAME", "A smaller model that guesses the next tokens",
       [&](Text text) { set_model(options, text); }},
      {"--speculation-length", "N", "The most tokens that a step gives, with those guesses",
       [&](Text text) {
         const size_t length = parse_size(text, 0, SpeculationOptions::kMaxDrafts);
         if (length > 1) options.drafts = length - 1;
       }},
  };
}

void check_speculation(const loading::Options& options) {
  const SpeculationOptions& speculation = options.speculation;
  if (speculation.method == kDraftModel && speculation.model.empty()) {
    throw UsageError("speculation by draft_model needs a model");
  }
}

}  // namespace isoline::config
