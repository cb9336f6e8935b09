#pragma once

#include <set>

#include "base/json.h"
#include "checkpoint/weight_store.h"
#include "gguf/header.h"
#include "gguf/tensor.h"

namespace isoline::gguf {

// A file on its way back to the config and the weights that transformers would have. It accounts
// for the architecture's keys, since one that nobody reads might change the model.
class Import {
 public:
  // `prefix` is that of the keys, with its dot.
  Import(const Header& header, std::string prefix);

  // Keys are given without the prefix.
  bool has(const std::string& key) const { return metadata_.has(prefix_ + key); }
  template <typename T>
  std::optional<T> get(const std::string& key) {
    return metadata_.get<T>(claim(key));
  }
  template <typename T>
  std::vector<T> list(const std::string& key) {
    return metadata_.list<T>(claim(key));
  }
  // From 1 to 2^24.
  size_t size(const std::string& key, std::optional<size_t> fallback = std::nullopt);
  // Into the config, or a part of it, if the file has the key.
  void copy(const std::string& key, const char* name) { copy(key, config, name); }
  void copy(const std::string& key, Json& object, const char* name);
  void ignore(std::initializer_list<const char*> keys);
  [[noreturn]] void reject(const std::string& key, std::string_view problem) const;

  // Tensors are given by their names in the file.
  bool has_tensor(const std::string& name) const { return tensors.contains(name); }
  // Whether any layer has one that is named so after "blk.N.".
  bool has_in_layers(std::string_view name) const;
  const Tensor& tensor(const std::string& name) const;
  std::optional<Tensor> take(const std::string& name);
  // Replaces each layer's `name`, and calls change(layer's prefix, tensor) to add what follows.
  void replace_in_layers(std::string_view name,
                         const std::function<void(const std::string&, const Tensor&)>& change);
  void change_in_layers(std::string_view name, const std::function<Tensor(const Tensor&)>& change);
  void add(const std::string& name, const Tensor& tensor);

  // Fails if a key was never read.
  void check_keys() const;

  Json config = Json::object();
  std::map<std::string, Tensor> tensors;
  // Weights that already have transformers' names.
  checkpoint::Catalog catalog;

 private:
  std::string claim(const std::string& key) { return *read_.insert(prefix_ + key).first; }

  JsonFields metadata_;
  std::string prefix_;
  std::set<std::string> read_;
};

// "blk.N.REST"
struct LayerTensor {
  static std::optional<LayerTensor> parse(std::string_view name, std::string_view start = "blk.");

  size_t layer;
  std::string rest;
};

}  // namespace isoline::gguf
