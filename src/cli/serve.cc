#include <malloc.h>

#include <thread>

#include "base/log.h"
#include "base/stopwatch.h"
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
constexpr std::chrono::milliseconds kWatchInterval{250};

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
    if (http) {
      serve(*http, stopwatch);
    } else {
      const loading::Executor self_checked(options_.engine);
    }
    return 0;
  }

 private:
  void serve(server::HttpServer& http, const Stopwatch& stopwatch) {
    if (auto& events = options_.engine.kv_events;
        events && !events->endpoint && !http.is_loopback())
      events->endpoint = "tcp://*:5557";
    if (http.is_loopback() && !options_.http.socket && options_.api.api_keys.empty())
      options_.api.local_name = options_.http.host.value_or("localhost");
    // Replies in flight refer to the service until the engine has ended them.
    server::HttpService service;
    engine::EngineGroup engine(options_.engine);
    give_back_large_buffers();
    service = server::make_dispatcher(engine, options_.api);
    const std::jthread watcher([&](const std::stop_token& stop) {
      std::mutex mutex;
      std::unique_lock lock(mutex);
      for (std::condition_variable_any timer; !engine.lost_ranks();) {
        if (timer.wait_for(lock, stop, kWatchInterval, [&] { return stop.stop_requested(); }))
          return;
      }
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
    if (const std::optional<std::string> cause = engine.lost_ranks()) throw Error(*cause);
    log::info("stopping");
  }

  config::ServeOptions options_;
};

}  // namespace

std::unique_ptr<Command> serve_command() { return std::make_unique<Serve>(); }

}  // namespace isoline::cli
