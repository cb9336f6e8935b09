#pragma once

#include "loading/options.h"

// The program's signal handlers, but for those by which HttpServer::run is stopped. The layers that
// the library and the Python module share install none.
namespace isoline::cli {

void install_signal_handlers();

// While it lives, Ctrl-C is noted instead of ending the program.
class InterruptCatcher {
 public:
  InterruptCatcher();
  InterruptCatcher(const InterruptCatcher&) = delete;
  InterruptCatcher& operator=(const InterruptCatcher&) = delete;
  ~InterruptCatcher();

  bool caught() const;
};

// loading::follow, for a rank that leaves SIGINT and SIGTERM to the leader.
int follow_leader(const loading::Options& options);

}  // namespace isoline::cli
