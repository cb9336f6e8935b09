#include "checkpoint/adapter/modules.h"

#include <algorithm>
#include <array>

#include "base/error.h"
#include "checkpoint/tensor_names.h"

namespace isoline::checkpoint {

std::string_view without_wrappers(std::string_view path) {
  for (const std::string_view wrapper :
       {"model.", "language_model.", "text_model.", "transformer."}) {
    if (path.starts_with(wrapper)) return without_wrappers(path.substr(wrapper.size()));
  }
  return path;
}

void AdapterModule::add(std::string part, const std::string& name, const HeldTensor& tensor) {
  const auto [entry, is_new] = parts_.try_emplace(std::move(part), name, &tensor);
  if (!is_new) fail("its tensors {} and {} mean the same", entry->second.first, name);
}

Weight AdapterModule::take(const std::string& part, const Shape& shape) {
  const auto entry = parts_.extract(part);
  if (!entry) fail("it has no {} for {}", part, path);
  const auto& [name, tensor] = entry.mapped();
  if (tensor->shape != shape) {
    fail("its tensor {} has the shape {}, where this model and the adapter's config call for {}",
         name, to_string(tensor->shape), to_string(shape));
  }
  return tensor->as_weight(name);
}

std::optional<Weight> AdapterModule::take_if_present(const std::string& part, const Shape& shape) {
  return has(part) ? std::optional(take(part, shape)) : std::nullopt;
}

void AdapterModule::check_all_taken() const {
  if (!parts_.empty())
    fail("its tensor {} has no place in this model", parts_.begin()->second.first);
}

AdapterModules group_by_module(const HeldTensors& tensors) {
  constexpr std::string_view kPrefix = "base_model.model.";
  constexpr std::array<std::pair<std::string_view, const char*>, 14> kSuffixes{{
      {".token_adapter.trainable_tokens_delta", "trainable_tokens_delta"},
      {".token_adapter.base_layer.weight", "base_layer.weight"},
      {".lora_A.weight", "lora_A"},
      {".lora_B.weight", "lora_B"},
      {".lora_B.bias", "lora_B.bias"},
      {".lora_embedding_A", "lora_A"},
      {".lora_embedding_B", "lora_B"},
      {".lora_magnitude_vector", "lora_magnitude_vector"},
      {".lora_magnitude_vector.weight", "lora_magnitude_vector"},
      {".base_layer.weight", "base_layer.weight"},
      {".base_layer.bias", "bias"},
      {".weight", "weight"},
      {".bias", "bias"},
      {"", "anything else"},
  }};
  AdapterModules modules;
  for (const auto& [name, tensor] : tensors) {
    std::string_view path =
        std::string_view(name).substr(name.starts_with(kPrefix) ? kPrefix.size() : 0);
    const auto [suffix, part] = *std::ranges::find_if(
        kSuffixes, [&](const auto& known) { return path.ends_with(known.first); });
    path.remove_suffix(suffix.size());
    AdapterModule& module = modules[std::string(without_wrappers(modern_name(path)))];
    module.path = path;
    module.add(part, name, tensor);
  }
  return modules;
}

}  // namespace isoline::checkpoint
