#pragma once

#include <map>
#include <optional>
#include <string>

#include "checkpoint/safetensors.h"
#include "checkpoint/weight.h"

namespace isoline::checkpoint {

enum class Contents : uint8_t { kWeights, kHeaders };

// Hands out a checkpoint's weights and accounts for every stored tensor: each must be taken or
// set aside before the model may run.
class WeightStore {
 public:
  // With kHeaders, the weights can be counted and measured but not read.
  static WeightStore open(const Folder& folder, Contents contents);
  // Holds whatever is asked of it, with random values.
  static WeightStore dummy(DType dtype);

  bool is_stored(std::string_view name) const { return unclaimed_.contains(name); }

  // `shape` has one or two extents. Fails unless the tensor exists and has exactly that shape.
  Weight take(const std::string& name, const Shape& shape);

  // Sets aside every unclaimed tensor whose name ends in `suffix`.
  void set_aside(std::string_view suffix, std::string_view reason);
  // Sets aside a weight already taken, if it equals `original`. Headers alone cannot tell, and it
  // is then assumed to.
  bool set_aside_if_copy(const Weight& weight, const Weight& original);
  // Tensor names, with the reason for each.
  const std::map<std::string, std::string>& tensors_set_aside() const { return set_aside_; }

  void check_all_claimed() const;

 private:
  std::string source_;
  Contents contents_ = Contents::kWeights;
  std::optional<DType> dummy_type_;
  StoredTensors unclaimed_;
  std::map<std::string, std::string> set_aside_;
};

}  // namespace isoline::checkpoint
