#include <malloc.h>

#include <thread>

#include "base/log.h"
#include "base/stopwatch.h"
#include "base/version.h"
#include "cli/command.h"
#include "cli/signals.h"
#include "config/compiled_flags.h"
#include "config/server_flags.h"
#include "loading/executor/follower.h"
#include "server/dispatcher.h"

namespace isoline::cli {
namespace {

// After a rank has failed: long enough for the errors to reach clients, and a probe to see it.
constexpr std::chrono::seconds kTimeToReport{3};

// Left to itself, the C library keeps up to 64 MiB of freed buffers for each thread that has
// handled a large request, which no budget would count.
void give_back_large_buffers() {
  ::mallopt(M_MMAP_THRESHOLD, 1 << 20);
  ::mallopt(M_TRIM_THRESHOLD, 4 << 20);
}

class Serve final : public Command {
 public:
  std::string name() const override { return "serve"; }
  std::string summary() const override { return "Serve a model over HTTP, as vllm serve does"; }
  Flags flags() override { return options_.flags(); }

  int run() override {
    options_.settle();
    const Stopwatch stopwatch;
    // A port that is taken should not wait for a compiler.
    std::optional<server::HttpServer> http;
    if (!loading::is_follower() && !options_.engine.compile.only) {
      options_.settle_access();
      http.emplace(options_.http);
    }
    config::prepare_model(options_.engine);
    if (loading::is_follower()) return follow_leader(options_.engine);
    loading::Executor executor(options_.engine);
    if (http) serve(executor, *http, stopwatch);
    return 0;
  }

 private:
  void serve(loading::Executor& executor, server::HttpServer& http, const Stopwatch& stopwatch) {
    take_fingerprint(executor);
    give_back_large_buffers();
    if (http.is_loopback() && !options_.http.socket && options_.api.api_keys.empty())
      options_.api.local_name = options_.http.host.value_or("localhost");
    // Replies in flight refer to the service until the engine has ended them.
    server::HttpService service;
    engine::Engine engine(executor);
    service = server::make_dispatcher(engine, options_.api);
    const std::jthread watcher([&](const std::stop_token& stop) {
      if (!executor.ranks().await_failure(stop)) return;
      std::this_thread::sleep_for(kTimeToReport);
      http.stop();
    });
    http.run(service, [&] {
      if (!options_.http.host && !options_.http.socket) {
        log::info("only this machine can connect; to let others, set --api-key or --host 0.0.0.0");
      } else if (!http.is_loopback() && options_.api.api_keys.empty()) {
        log::warning(
            "anyone who can reach this machine can use the server; set --api-key, or keep it "
            "local with --host 127.0.0.1");
      }
      log::info("ready in {:.2f} s, listening on {}", stopwatch.seconds(), http.url());
    });
    executor.ranks().throw_if_failed();
    log::info("stopping");
  }

  void take_fingerprint(loading::Executor& executor) {
    using enum config::ServeOptions::Fingerprint;
    if (options_.fingerprint != kFull && options_.fingerprint != kHash) return;
    const std::string release = options_.fingerprint == kFull ? fmt::format("{}-", version()) : "";
    options_.api.fingerprint = "isoline-" + release + short_hex(executor.fingerprint());
  }

  config::ServeOptions options_;
};

}  // namespace

std::unique_ptr<Command> serve_command() { return std::make_unique<Serve>(); }

}  // namespace isoline::cli
