#include "gguf/import.h"

#include "base/error.h"
#include "base/strings.h"

namespace isoline::gguf {

std::optional<LayerTensor> LayerTensor::parse(std::string_view name, std::string_view start) {
  const size_t dot = name.find('.', start.size());
  if (!name.starts_with(start) || dot == name.npos) return std::nullopt;
  const auto layer = parse_number<size_t>(name.substr(start.size(), dot - start.size()));
  if (!layer) return std::nullopt;
  return LayerTensor{*layer, std::string(name.substr(dot + 1))};
}

Import::Import(const Header& header, std::string prefix)
    : metadata_(header.metadata), prefix_(std::move(prefix)) {
  for (const auto& [name, stored] : header.tensors) tensors.emplace(name, stored);
}

size_t Import::size(const std::string& key, std::optional<size_t> fallback) {
  constexpr size_t kLimit = size_t{1} << 24U;
  const size_t value = has(key) || !fallback ? metadata_.require<size_t>(claim(key)) : *fallback;
  if (value < 1 || value > kLimit)
    reject(key, fmt::format("is {}; it must be from 1 to {}", value, kLimit));
  return value;
}

void Import::copy(const std::string& key, Json& object, const char* name) {
  if (const Json* value = metadata_.find(claim(key))) object[name] = *value;
}

void Import::ignore(std::initializer_list<const char*> keys) {
  for (const char* key : keys) claim(key);
}

void Import::reject(const std::string& key, std::string_view problem) const {
  metadata_.reject(prefix_ + key, problem);
}

bool Import::has_in_layers(std::string_view name) const {
  return std::ranges::any_of(tensors, [&](const auto& entry) {
    const auto parsed = LayerTensor::parse(entry.first);
    return parsed && parsed->rest == name;
  });
}

const Tensor& Import::tensor(const std::string& name) const {
  if (!has_tensor(name)) metadata_.reject(name, "is missing among the tensors");
  return tensors.at(name);
}

std::optional<Tensor> Import::take(const std::string& name) {
  auto node = tensors.extract(name);
  return node ? std::optional(std::move(node.mapped())) : std::nullopt;
}

void Import::replace_in_layers(
    std::string_view name, const std::function<void(const std::string&, const Tensor&)>& change) {
  std::vector<std::string> found;
  for (const auto& [each, tensor] : tensors) {
    if (const auto parsed = LayerTensor::parse(each); parsed && parsed->rest == name)
      found.push_back(each);
  }
  for (const std::string& each : found)
    change(each.substr(0, each.size() - name.size()), *take(each));
}

void Import::change_in_layers(std::string_view name,
                              const std::function<Tensor(const Tensor&)>& change) {
  replace_in_layers(name, [&](const std::string& layer, const Tensor& tensor) {
    add(layer + std::string(name), change(tensor));
  });
}

void Import::add(const std::string& name, const Tensor& tensor) {
  if (!tensors.emplace(name, tensor).second)
    tensor.reject(fmt::format("holds {}, which is also stored by itself", name));
}

void Import::check_keys() const {
  for (const std::string& key : metadata_.keys()) {
    // Those weights are rotated, and mean nothing without a transform of the activations.
    const bool matters = key.starts_with(prefix_) || key.starts_with("prism.");
    if (matters && !read_.contains(key)) metadata_.reject(key, "is not supported");
  }
}

}  // namespace isoline::gguf
