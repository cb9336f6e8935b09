#pragma once

#include "backends/interface/step.h"
#include "base/thread_pool.h"
#include "engine/scheduling/sequence.h"
#include "models/model.h"

namespace isoline::engine {

// Gives each token of the step the features that models::Model::ngrams describes. `plan` are its
// chunks. Every token must be known, and an image's must have their own features already.
void add_ngram_features(const models::Model& model, std::span<const ScheduledSeq> plan,
                        backends::Step& step, ThreadPool& pool);

}  // namespace isoline::engine
