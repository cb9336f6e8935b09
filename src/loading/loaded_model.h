#pragma once

#include "loading/input/input_processor.h"
#include "loading/input/pooler.h"
#include "loading/model/model_source.h"

namespace isoline::loading {

// All of a model that does not depend on where it runs: its graphs, the handles of its weights, its
// tokenizer and its template. Nothing in it changes, so any number of executors can share it.
struct LoadedModel {
  // New weights for a model keep its input processor, which must not outlive that model.
  LoadedModel(ModelSource opened, const Options& options,
              std::shared_ptr<const InputProcessor> kept = nullptr)
      : source(std::move(opened)),
        input_processor(kept ? std::move(kept) : std::make_shared<InputProcessor>(source, options)),
        pooler(source.pooling ? std::make_unique<Pooler>(source, *input_processor) : nullptr) {}

  const ModelSource source;
  const std::shared_ptr<const InputProcessor> input_processor;
  const std::unique_ptr<const Pooler> pooler;  // Null if the model generates.
};

}  // namespace isoline::loading
