#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/json_fields.h"
#include "checkpoint/quant_configs/name_pattern.h"

namespace isoline::checkpoint {

// What adapter_config.json says of each module, as peft reads it.
class PeftConfig {
 public:
  // Refuses any setting that changes an adapter's meaning and is not implemented.
  explicit PeftConfig(const JsonFields& config);

  // For a linear or an embedding. The embedding and the head are in no layer.
  bool targets(const std::string& module, std::optional<size_t> layer) const;
  // For a parameter that is not a linear's to peft: a router's weight, or a stack of experts.
  bool targets_parameter(const std::string& name) const { return parameters_.holds(name); }
  bool saves_whole(const std::string& module) const;
  // The rows of a module that were trained whole: trainable_token_indices. Null if there are none.
  const std::vector<size_t>* trained_rows(const std::string& module) const;
  size_t rank(const std::string& module) const;
  double scale(const std::string& module) const;

  // By the end of a module's name.
  std::vector<std::pair<std::string, std::vector<size_t>>> trained_tokens;
  bool use_dora;
  bool lora_bias;
  bool ensure_weight_tying;
  bool fan_in_fan_out;      // The base model stores its matrices transposed. A and B are as ever.
  bool transposes_experts;  // Whether the peft that saved it did.

 private:
  using Overrides = std::vector<std::pair<NamePattern, double>>;

  // A list of dotted suffixes, or one pattern for the whole name.
  struct Selection {
    Selection(const JsonFields& config, const char* key);
    bool holds(const std::string& module) const;

    std::vector<std::string> suffixes;
    std::optional<NamePattern> pattern;
    bool all_linear = false;
  };

  size_t rank_;
  double alpha_;
  bool use_rslora_;
  Overrides ranks_;
  Overrides alphas_;
  Selection targeted_;
  Selection excluded_;
  Selection parameters_;
  std::vector<std::string> saved_;
  std::vector<size_t> layers_;  // Empty for all.
};

}  // namespace isoline::checkpoint
