#pragma once

#include "cli/flags/flag.h"
#include "engine/options.h"
#include "server/http/http.h"
#include "server/settings.h"

namespace isoline::cli {

// All that `isoline serve` can be told.
struct ServeOptions {
  enum class Fingerprint : uint8_t { kFull, kHash, kCustom, kNone };

  Flags flags();
  // Checks the flags against each other, and fills in the rest from the environment and defaults.
  void settle();
  // Likewise for the keys and the address, which only a server that will listen needs.
  void settle_access();

  engine::Options engine;
  server::HttpOptions http;
  server::Settings api;
  Fingerprint fingerprint = Fingerprint::kFull;

 private:
  void read_environment();
};

}  // namespace isoline::cli
