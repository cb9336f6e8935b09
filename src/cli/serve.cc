#include "base/log.h"
#include "base/stopwatch.h"
#include "cli/engine_flags.h"
#include "cli/values.h"
#include "server/api.h"

namespace isoline::cli {
namespace {

class Serve final : public Command {
 public:
  std::string name() const override { return "serve"; }
  std::string summary() const override { return "Serve a model over OpenAI's HTTP API"; }

  Flags flags() override {
    using Text = const std::string&;
    const Flags own{
        {"--host", "HOST", "The address to listen on (default: every IPv4 interface)",
         [&](Text text) { host_ = text; }},
        {"--port", "PORT", "The port to listen on; 0 takes a free one (default: 8000)",
         [&](Text text) { port_ = static_cast<uint16_t>(parse_integer(text, 0, UINT16_MAX)); }},
        {"--served-model-name", "NAME...", "What requests call the model (default: MODEL)",
         [&](Text text) { model_names_.push_back(text); }},
        {"--max-logprobs", "N", "Most logprobs per token; -1 for no limit (default: 20)",
         [&](Text text) { options_.max_logprobs = parse_integer(text, -1); }},
    };
    return join({engine_flags(options_), own});
  }

  int run() override {
    require_model(options_);
    if (model_names_.empty()) model_names_.push_back(options_.model);
    const Stopwatch stopwatch;
    server::HttpServer http(host_, port_);
    engine::Runtime runtime(options_);
    engine::Engine engine(runtime);
    http.run(server::openai_api(engine, model_names_), [&] {
      if (!http.is_loopback()) {
        log::warning(
            "anyone who can reach this machine can use the server; --host 127.0.0.1 keeps it "
            "local");
      }
      log::info("ready in {:.2f} s, listening on {}", stopwatch.seconds(), http.url());
    });
    log::info("stopping");
    return 0;
  }

 private:
  engine::Options options_;
  std::string host_ = "0.0.0.0";
  uint16_t port_ = 8000;
  std::vector<std::string> model_names_;
};

}  // namespace

std::unique_ptr<Command> serve_command() { return std::make_unique<Serve>(); }

}  // namespace isoline::cli
