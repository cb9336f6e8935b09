#include <unistd.h>

#include <iostream>

#include "base/log.h"
#include "base/stopwatch.h"
#include "cli/command.h"
#include "cli/signals.h"
#include "config/compiled_flags.h"
#include "config/server_flags.h"
#include "config/values.h"
#include "loading/executor/follower.h"
#include "server/batch/batch_job.h"
#include "server/dispatcher.h"

namespace isoline::cli {
namespace {

// A bar on a terminal, and else a line in the log now and then.
class ProgressBar {
 public:
  explicit ProgressBar(std::optional<size_t> total) : total_(total) {}
  ProgressBar(const ProgressBar&) = delete;
  ProgressBar& operator=(const ProgressBar&) = delete;
  ~ProgressBar() { std::cerr << (is_terminal_ ? "\r\033[K" : ""); }

  void show(const server::BatchProgress& progress) {
    constexpr size_t kWidth = 30;
    if (since_shown_.seconds() < (is_terminal_ ? 0.1 : 10) &&
        !(is_terminal_ && progress.done == total_))
      return;
    since_shown_ = {};
    const double rate = static_cast<double>(progress.done - progress.earlier) / time_.seconds();
    const size_t total = std::max(total_.value_or(0), progress.done);
    const std::string text =
        total_ ? fmt::format("{} of {} lines, {:.1f} a second, {:.0f} s left", progress.done, total,
                             rate, static_cast<double>(total - progress.done) / rate)
               : fmt::format("{} lines, {:.1f} a second", progress.done, rate);
    if (!is_terminal_) return log::info("{}", text);
    const std::string bar(total_ ? progress.done * kWidth / total : 0, '#');
    std::cerr << fmt::format("\r[{:<{}}] {}\033[K", bar, kWidth, text);
  }

 private:
  std::optional<size_t> total_;
  bool is_terminal_ = ::isatty(STDERR_FILENO) != 0;
  Stopwatch time_;
  Stopwatch since_shown_;
};

class RunBatch final : public Command {
 public:
  std::string name() const override { return "run-batch"; }
  std::string summary() const override {
    return "Answer a file of requests in OpenAI's batch format";
  }

  Flags flags() override {
    const auto path_of = [](Text text) {
      if (text.find("://") != text.npos) reject("must be a file on this machine, and not a URL");
      return text;
    };
    constexpr std::array kMoot{
        config::FlagGroup{"output-tmp-dir=", "results are written as they come"},
        config::FlagGroup{"enable-metrics host= port= url=", "a batch job serves no metrics"}};
    const Flags own{
        {"-i,--input-file", "FILE", "A request on each line",
         [=, this](Text text) { input_ = path_of(text); }},
        {"-o,--output-file", "FILE",
         "A result on each line; a run that was cut short goes on from its end",
         [=, this](Text text) { output_ = path_of(text); }},
        {"--max-inflight", "N",
         "Most lines in work at once (default: twice --max-num-seqs for each replica)",
         [&](Text text) { most_in_flight_ = config::parse_size(text, 1, size_t{1} << 20U); }}};
    return config::join({own, options_.offline_flags(), config::expand(kMoot, config::moot_flag)});
  }

  int run() override {
    if (input_.empty() || output_.empty()) throw UsageError("name the files, with -i and -o");
    if (std::error_code absent; std::filesystem::equivalent(input_, output_, absent) &&
                                std::filesystem::is_regular_file(input_))
      throw UsageError("-i and -o name the same file");
    loading::Options& engine = options_.engine;
    engine.max_num_queued_reqs = engine.max_num_queued_tokens = SIZE_MAX;
    options_.settle();
    engine.wants_fingerprint = true;
    options_.api.dev_mode = options_.api.update_adapters = options_.api.store_responses = false;
    if (loading::is_follower()) {
      config::prepare_model(engine);
      return follow_leader(engine);
    }
    server::BatchInput input(input_);
    server::BatchOutput output(output_);
    config::prepare_model(engine);
    const auto [earlier, done, refused] = answer(input, output);
    log::info("{} has {} results: {} from an earlier run, {} answered and {} refused", output_,
              done, earlier, done - earlier - refused, refused);
    return 0;
  }

 private:
  server::BatchProgress answer(server::BatchInput& input, server::BatchOutput& output) const {
    server::HttpService service;  // Replies in flight refer to it until the engine has ended them.
    engine::EngineGroup engine(options_.engine);
    service = server::make_dispatcher(engine, options_.api);
    const std::shared_ptr<void> stopper(nullptr, [&](void* /*none*/) { service.on_stop(); });
    ProgressBar bar(input.total());
    return server::run_batch(
        engine, options_.api, service, input, output,
        most_in_flight_.value_or(2 * options_.engine.max_num_seqs * engine.replicas()),
        std::bind_front(&ProgressBar::show, &bar));
  }

  config::ServeOptions options_;
  std::string input_;
  std::string output_;
  std::optional<size_t> most_in_flight_;
};

}  // namespace

std::unique_ptr<Command> run_batch_command() { return std::make_unique<RunBatch>(); }

}  // namespace isoline::cli
