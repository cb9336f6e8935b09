#pragma once

#include "loading/executor/memory_plan.h"
#include "loading/loaded_model.h"

namespace isoline::loading {

// What it takes to read and check a request. It stays true while executors come and go.
class ServedModel {
 public:
  ServedModel(Options options, std::shared_ptr<const LoadedModel> loaded, MemoryPlan plan)
      : options_(std::move(options)), loaded_(std::move(loaded)), plan_(std::move(plan)) {}

  const Options& options() const { return options_; }
  const std::shared_ptr<const LoadedModel>& loaded() const { return loaded_; }
  const ModelSource& source() const { return loaded_->source; }
  const Pooler& pooler() const { return *loaded_->pooler; }  // Only of a pooling model.
  const InputProcessor& input_processor() const { return *loaded_->input_processor; }
  const MemoryPlan& plan() const { return plan_; }  // Of each replica.
  size_t vocabulary_size() const { return source().model.graph.vocabulary_size(); }

 private:
  Options options_;
  std::shared_ptr<const LoadedModel> loaded_;
  MemoryPlan plan_;
};

}  // namespace isoline::loading
