#pragma once

#include <map>
#include <optional>
#include <string>

#include "checkpoint/adapter/held_tensor.h"

namespace isoline::checkpoint {

// Wrappers differ between the class that was trained and the one that is served.
std::string_view without_wrappers(std::string_view path);

// An adapter's tensors for one module, by what follows its name: "lora_A", "bias" and so on.
class AdapterModule {
 public:
  std::string path;  // As the config's patterns know it.

  void add(std::string part, const std::string& name, const HeldTensor& tensor);
  bool has(const std::string& part) const { return parts_.contains(part); }
  bool has(const std::string& part, const Shape& shape) const {
    return has(part) && parts_.at(part).second->shape == shape;
  }
  Weight take(const std::string& part, const Shape& shape);
  std::optional<Weight> take_if_present(const std::string& part, const Shape& shape);
  void check_all_taken() const;

 private:
  std::map<std::string, std::pair<std::string, const HeldTensor*>> parts_;
};

// By their paths without wrappers. They point into the tensors.
using AdapterModules = std::map<std::string, AdapterModule, std::less<>>;
AdapterModules group_by_module(const HeldTensors& tensors);

}  // namespace isoline::checkpoint
