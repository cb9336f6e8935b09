#include "api/monitoring/metrics.h"

#include <fmt/format.h>
#include <prometheus/summary.h>
#include <prometheus/text_serializer.h>

#include <deque>

#include "api/monitoring/engine_metrics.h"
#include "api/monitoring/process_metrics.h"
#include "base/log.h"
#include "base/stopwatch.h"
#include "text/unicode.h"

namespace isoline::api {
namespace {

// vLLM writes le="5.0", and some databases match a label as text.
std::string with_decimal_bounds(std::string_view text) {
  constexpr std::string_view kLabel = "le=\"";
  std::string result;
  for (size_t at = text.find(kLabel); at != text.npos; at = text.find(kLabel)) {
    const size_t end = text.find_first_not_of("0123456789", at + kLabel.size());
    const bool is_whole =
        text[end] == '"' && text[end - 1] != '"' && (text[at - 1] == ',' || text[at - 1] == '{');
    result.append(text.substr(0, end)).append(is_whole ? ".0" : "");
    text.remove_prefix(end);
  }
  return result.append(text);
}

}  // namespace

// Those of the library that instruments vLLM's server.
class HttpMetrics {
 public:
  explicit HttpMetrics(prometheus::Registry& registry)
      : requests_(prometheus::BuildCounter()
                      .Name("http_requests_total")
                      .Help("Requests, by route, method and class of status.")
                      .Register(registry)),
        request_bytes_(prometheus::BuildSummary()
                           .Name("http_request_size_bytes")
                           .Help("The bodies of requests.")
                           .Register(registry)),
        response_bytes_(prometheus::BuildSummary()
                            .Name("http_response_size_bytes")
                            .Help("Responses, with their headers.")
                            .Register(registry)),
        by_route_(prometheus::BuildHistogram()
                      .Name("http_request_duration_seconds")
                      .Help("From a request's header to its response's end.")
                      .Register(registry)),
        overall_(prometheus::BuildHistogram()
                     .Name("http_request_duration_highr_seconds")
                     .Help("The same for all routes, in finer buckets.")
                     .Register(registry)
                     .Add({}, Buckets{0.01, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5, 0.75, 1,  1.5, 2,
                                      2.5,  3,     3.5,  4,     4.5, 5,    7.5, 10,   30, 60})) {}

  void record(const HttpSample& sample) {
    prometheus::Labels labels{{"handler", sample.route}};
    request_bytes_.Add(labels, prometheus::Summary::Quantiles())
        .Observe(static_cast<double>(sample.request_bytes));
    response_bytes_.Add(labels, prometheus::Summary::Quantiles())
        .Observe(static_cast<double>(sample.response_bytes));
    labels["method"] = sample.method;
    by_route_.Add(labels, Buckets{0.1, 0.5, 1}).Observe(sample.seconds);
    overall_.Observe(sample.seconds);
    labels["status"] = fmt::format("{}xx", sample.status / 100);
    requests_.Add(labels).Increment();
  }

 private:
  using Buckets = prometheus::Histogram::BucketBoundaries;

  prometheus::Family<prometheus::Counter>& requests_;
  prometheus::Family<prometheus::Summary>& request_bytes_;
  prometheus::Family<prometheus::Summary>& response_bytes_;
  prometheus::Family<prometheus::Histogram>& by_route_;
  prometheus::Histogram& overall_;
};

struct Metrics::State {
  const engine::EngineGroup& engine;
  prometheus::Registry registry{};
  std::deque<EngineMetrics> replicas{};
  HttpMetrics http{registry};

  std::mutex mutex{};  // For sampling the engines, and for the last report.
  Stopwatch since_report{};
  EngineMetrics::Activity reported{};
};

Metrics::Metrics(const engine::EngineGroup& engine, const std::string& model_name)
    : state_(new State{engine}) {
  for (size_t replica = 0; replica < engine.replicas(); ++replica) {
    state_->replicas.emplace_back(
        state_->registry, engine,
        prometheus::Labels{{"engine", std::to_string(replica)},
                           {"model_name", text::repair_utf8(model_name)}});
  }
}

Metrics::~Metrics() = default;

void Metrics::record(const engine::Update& update, Progress& progress) {
  state_->replicas[update.replica].record(update, progress);
}

void Metrics::record_request(size_t replica, size_t n, size_t max_tokens, size_t longest_reply) {
  state_->replicas[replica].record_request(n, max_tokens, longest_reply);
}

void Metrics::record_abort(size_t replica) { state_->replicas[replica].record_abort(); }
void Metrics::record_rejection() { state_->replicas[0].record_rejection(); }
void Metrics::record_http(const HttpSample& sample) { state_->http.record(sample); }

std::string Metrics::text() {
  const std::lock_guard lock(state_->mutex);
  const std::optional<int> sleep_level = state_->engine.status().sleep_level;
  for (size_t replica = 0; const engine::Load& load : state_->engine.loads())
    state_->replicas[replica++].sample(load, sleep_level);
  std::vector<prometheus::MetricFamily> families = state_->registry.Collect();
  std::ranges::move(collect_process_metrics(), std::back_inserter(families));
  return with_decimal_bounds(prometheus::TextSerializer().Serialize(families));
}

void Metrics::log_activity() {
  State& state = *state_;
  const std::lock_guard lock(state.mutex);
  EngineMetrics::Activity now;
  for (const EngineMetrics& replica : state.replicas) replica.add_activity(now);
  const EngineMetrics::Activity before = std::exchange(state.reported, now);
  engine::Load total;
  for (const engine::Load& load : state.engine.loads()) {
    total.running += load.running;
    total.waiting += load.waiting;
    total.blocks_held += load.blocks_held;
  }
  const double elapsed = std::exchange(state.since_report, {}).seconds();
  const double prompt = now.computed - before.computed;
  const double generated = now.generated - before.generated;
  if (prompt + generated == 0 && total.running == 0) return;
  const size_t blocks = state.replicas.size() * state.engine.model().plan().capacity.blocks;
  log::info(
      "{:.1f} prompt and {:.1f} generated tokens/s; {} running, {} waiting; cache {:.1f}% in use, "
      "{:.1f}% hits",
      prompt / elapsed, generated / elapsed, total.running, total.waiting,
      100 * static_cast<double>(total.blocks_held) / static_cast<double>(blocks),
      100 * now.hits / std::max(1.0, now.queries));
}

}  // namespace isoline::api
