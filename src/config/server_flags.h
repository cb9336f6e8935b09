#pragma once

#include "api/settings.h"
#include "config/flag.h"
#include "config/http_options.h"
#include "loading/options.h"

namespace isoline::config {

// All that `isoline serve` can be told.
struct ServeOptions {
  enum class Fingerprint : uint8_t { kFull, kHash, kCustom, kNone };

  Flags flags();
  Flags offline_flags();  // Without those of the listener.
  // Checks the flags against each other, and fills in the rest from the environment and defaults.
  void settle();
  // Likewise for the keys and the address, which only a server that will listen needs.
  void settle_access();

  loading::Options engine;
  HttpOptions http;
  api::Settings api;
  Fingerprint fingerprint = Fingerprint::kFull;

 private:
  void read_environment();
};

}  // namespace isoline::config
