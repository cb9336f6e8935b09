#pragma once

#include <algorithm>
#include <map>

#include "engine/runtime.h"

namespace isoline::cli {

// Adapters for a fixed batch, which has no engine to keep them.
class LoadedAdapters {
 public:
  // Each name is one of the runtime's options, and may repeat.
  LoadedAdapters(engine::Runtime& runtime, const std::vector<std::string>& names) {
    for (const std::string& name : names) {
      if (!entries_.contains(name)) entries_.emplace(name, load(runtime, name));
      in_order_.push_back(entries_.at(name).weights.language.get());
    }
    if (!names.empty()) first_ = &entries_.at(names.front()).meaning;
  }
  LoadedAdapters(const LoadedAdapters&) = delete;
  LoadedAdapters& operator=(const LoadedAdapters&) = delete;
  ~LoadedAdapters() = default;

  const std::vector<const backends::LoadedAdapter*>& all() const { return in_order_; }
  const graph::Adapter* first() const { return first_; }  // Null if there are none.

 private:
  struct Entry {
    graph::Adapter meaning;
    engine::AdapterWeights weights;
  };

  static Entry load(engine::Runtime& runtime, const std::string& name) {
    const auto& sources = runtime.options().lora.adapters;
    const auto source = std::ranges::find(sources, name, &engine::AdapterSource::name);
    if (source == sources.end()) fail("there is no adapter called '{}'", name);
    try {
      Entry entry{runtime.read_adapter(*source, runtime.open_adapter(*source)).first};
      entry.weights = runtime.load_adapter(entry.meaning, /*check=*/true);
      return entry;
    } catch (const Error& error) {
      fail("the adapter '{}' is refused: {}", name, error.what());
    }
  }

  std::map<std::string, Entry> entries_;
  std::vector<const backends::LoadedAdapter*> in_order_;
  const graph::Adapter* first_ = nullptr;
};

}  // namespace isoline::cli
