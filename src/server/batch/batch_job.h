#pragma once

#include "api/settings.h"
#include "engine/replicas/engine_group.h"
#include "server/batch/batch_files.h"
#include "server/http/http.h"

namespace isoline::server {

struct BatchProgress {
  size_t earlier = 0;  // Lines that an earlier run has done.
  size_t done = 0;     // With those.
  size_t refused = 0;  // In this run.
};

// Answers each line of OpenAI's batch format through the dispatcher of that engine and those
// settings, with up to `most_in_flight` at once. `report` is called after each line. Fails if the
// engine does, and can then be run again.
BatchProgress run_batch(engine::EngineGroup& engine, const api::Settings& settings,
                        const HttpService& service, BatchInput& input, BatchOutput& output,
                        size_t most_in_flight,
                        const std::function<void(const BatchProgress&)>& report);

}  // namespace isoline::server
