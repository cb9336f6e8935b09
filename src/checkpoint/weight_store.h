#pragma once

#include <map>
#include <optional>
#include <string>

#include "checkpoint/folder.h"
#include "checkpoint/ledger.h"
#include "checkpoint/quant_configs/quant_config.h"
#include "checkpoint/stacked_experts.h"
#include "checkpoint/weight.h"

namespace isoline::checkpoint {

// Weights in the form in which a family takes them, with no scheme left to read.
struct Catalog {
  std::map<std::string, Weight> weights;
  std::map<std::string, CacheScales> cache_scales;  // By attention, where there are any.
};

// Hands out a checkpoint's weights, however they are stored, and accounts for every tensor.
class WeightStore {
 public:
  // With kHeaders, the weights can be counted and measured but not read.
  static WeightStore open(const Folder& folder, StoredTensors stored, QuantConfig quant_config,
                          Contents contents);
  // `source` names it in messages.
  static WeightStore of(Catalog catalog, const std::string& source);
  // Holds whatever is asked of it, with random values.
  static WeightStore dummy(DType dtype, QuantConfig quant_config = {});

  bool is_dummy() const { return dummy_type_.has_value(); }
  bool has_prefix(std::string_view prefix) const { return ledger_.has_prefix(prefix); }
  bool has_matrix(const std::string& module) const;
  // Each fails unless the tensors exist, and have exactly the shapes and types that it takes.
  Weight take_matrix(const Module& module);
  // One that is stored with its inputs as rows, under this tensor's name.
  Weight take_transposed(const std::string& name, size_t rows, size_t columns);
  Weight take_vector(const std::string& name, size_t size) { return take_tensor(name, {size}); }
  // One that is never quantized, as a matrix whose rows run along its first axis.
  Weight take_tensor(const std::string& name, const Shape& shape);
  // Sets aside a tensor of integers, if it is stored, and fails unless it holds these.
  void expect_integers(const std::string& name, const std::vector<int64_t>& values);
  CacheScales take_cache_scales(const std::string& attention, size_t heads);
  // After this each expert's projections can be taken as modules, however they are stored.
  void unstack(const ExpertShape& experts);

  // Sets aside every unclaimed tensor whose name has these whole, dotted parts.
  void set_aside(std::string_view part, std::string_view reason) {
    ledger_.set_aside_all(part, reason);
  }
  // Sets aside a weight already taken, if it equals `original`. Headers alone cannot tell, and it
  // is then assumed to.
  bool set_aside_if_copy(const Weight& weight, const Weight& original);
  const std::map<std::string, std::string>& tensors_set_aside() const {
    return ledger_.tensors_set_aside();
  }

  const Catalog& taken() const { return taken_; }

  // Fails if a tensor was neither taken nor set aside.
  void finish();

 private:
  Weight read_matrix(const Module& module);
  Weight read_tensor(const std::string& name, const Shape& shape);
  Weight take_listed(const std::string& name, size_t rows, size_t columns);
  Weight record(Weight weight);
  std::optional<Scheme> scheme_of(const Module& module) const;

  Ledger ledger_;
  QuantConfig quant_config_;
  Contents contents_ = Contents::kWeights;
  std::optional<DType> dummy_type_;
  std::optional<Catalog> catalog_;
  Catalog taken_;
  std::map<std::string, std::string> stored_names_;  // Of the modules that were renamed.
  std::vector<std::string> quantized_modules_;
};

}  // namespace isoline::checkpoint
