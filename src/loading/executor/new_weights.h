#pragma once

#include "loading/executor/served_model.h"

namespace isoline::loading {

// Opens a folder of new weights for a model that is being served, and keeps that model's tokenizer,
// template and memory plan. Fails, having read no weight, if they do not suit it.
ServedModel open_new_weights(const ServedModel& served, const std::string& folder);

}  // namespace isoline::loading
