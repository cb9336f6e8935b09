#pragma once

#include <algorithm>
#include <map>

#include "loading/executor/adapter_loading.h"

namespace isoline::cli {

// Adapters for a fixed batch, which has no engine to keep them.
class LoadedAdapters {
 public:
  // Each name is one of the executor's options, and may repeat.
  LoadedAdapters(loading::Executor& executor, const std::vector<std::string>& names) {
    for (const std::string& name : names) {
      const auto entry = entries_.try_emplace(name, executor, source_of(executor, name)).first;
      in_order_.push_back(entry->second.weights.language.get());
    }
    if (!names.empty()) first_ = &entries_.at(names.front()).meaning;
  }
  LoadedAdapters(const LoadedAdapters&) = delete;
  LoadedAdapters& operator=(const LoadedAdapters&) = delete;
  ~LoadedAdapters() = default;

  const std::vector<const backends::LoadedAdapter*>& all() const { return in_order_; }
  const graph::Adapter* first() const { return first_; }  // Null if there are none.

 private:
  static const loading::AdapterSource& source_of(const loading::Executor& executor,
                                                 const std::string& name) {
    const auto& sources = executor.options().lora.adapters;
    const auto source = std::ranges::find(sources, name, &loading::AdapterSource::name);
    if (source == sources.end()) fail("there is no adapter called '{}'", name);
    return *source;
  }

  std::map<std::string, loading::CheckedAdapter> entries_;
  std::vector<const backends::LoadedAdapter*> in_order_;
  const graph::Adapter* first_ = nullptr;
};

}  // namespace isoline::cli
