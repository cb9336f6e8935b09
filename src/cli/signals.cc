#include "cli/signals.h"

#include <unistd.h>

#include <atomic>
#include <csignal>

#include "collective/world.h"
#include "loading/executor/follower.h"

namespace isoline::cli {
namespace {

std::atomic<bool> interrupted = false;

void report_lost_page(int /*signal*/) {
  constexpr std::string_view kMessage =
      "ERROR a mapped file of weights has been truncated, or its disk has failed\n";
  [[maybe_unused]] const ssize_t written = ::write(STDERR_FILENO, kMessage.data(), kMessage.size());
  ::_exit(1);
}

}  // namespace

void install_signal_handlers() {
  // The write that would raise either then fails, and its error names the file.
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);
  std::signal(SIGBUS, report_lost_page);
  if (collective::find_launch()) {
    std::signal(SIGCONT, [](int /*signal*/) { collective::expect_lost_rank(); });
  }
}

InterruptCatcher::InterruptCatcher() {
  interrupted = false;
  std::signal(SIGINT, [](int /*signal*/) { interrupted = true; });
}

InterruptCatcher::~InterruptCatcher() { std::signal(SIGINT, SIG_DFL); }

bool InterruptCatcher::caught() const { return interrupted; }

// A launcher signals all ranks, and the leader may have requests to finish first.
int follow_leader(const loading::Options& options) {
  return loading::follow(options, [] {
    for (const int signal : {SIGINT, SIGTERM}) std::signal(signal, SIG_IGN);
  });
}

}  // namespace isoline::cli
