#pragma once

#include <map>
#include <string>

#include "checkpoint/safetensors.h"

namespace isoline::checkpoint {

// Accounts for a checkpoint's tensors: each must be taken or set aside before the model may run.
class Ledger {
 public:
  Ledger() = default;
  Ledger(std::string source, StoredTensors tensors)
      : source_(std::move(source)), unclaimed_(std::move(tensors)) {}

  // Null unless it is stored and still unclaimed.
  const StoredTensor* find(std::string_view name) const;
  bool has_prefix(std::string_view prefix) const {
    const auto next = unclaimed_.lower_bound(prefix);
    return next != unclaimed_.end() && next->first.starts_with(prefix);
  }
  StoredTensor take(const std::string& name);
  // Lists a part of a tensor that has been taken, to be claimed under a name of its own.
  void relist(const std::string& name, const StoredTensor& part);

  // `name` has been taken, and turns out not to be needed.
  void set_aside(const std::string& name, std::string reason) {
    set_aside_[name] = std::move(reason);
  }
  // Every unclaimed tensor whose name has these whole, dotted parts.
  void set_aside_all(std::string_view part, std::string_view reason);
  // Only if it is unclaimed and holds nothing but zeros, or cannot be read to tell.
  void set_aside_if_zero(const std::string& name);
  // Tensor names, with the reason for each.
  const std::map<std::string, std::string>& tensors_set_aside() const { return set_aside_; }

  void check_all_claimed() const;

 private:
  std::string source_;
  StoredTensors unclaimed_;
  std::map<std::string, std::string> set_aside_;
};

}  // namespace isoline::checkpoint
