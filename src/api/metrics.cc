#include "api/metrics.h"

#include <fmt/format.h>
#include <prometheus/counter.h>
#include <prometheus/gauge.h>
#include <prometheus/histogram.h>
#include <prometheus/registry.h>
#include <prometheus/text_serializer.h>

#include "base/log.h"
#include "base/stopwatch.h"
#include "text/unicode.h"

namespace isoline::api {
namespace {

using prometheus::Counter;
using prometheus::Gauge;
using prometheus::Histogram;
using prometheus::Labels;
using Buckets = Histogram::BucketBoundaries;

// vLLM's, so that histograms of both servers can be added up.
const Buckets kFirstToken{0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75,
                          1,     2.5,   5,    7.5,  10,   20,   40,   80,  160,  640, 2560};
const Buckets kPerToken{0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5,
                        0.75, 1,     2.5,  5,     7.5, 10,   20,  40,  80};
const Buckets kPerRequest{0.3, 0.5, 0.8, 1,  1.5, 2,   2.5, 5,   10,   15,  20,
                          30,  40,  50,  60, 120, 240, 480, 960, 1920, 7680};

Buckets one_two_five(size_t limit) {
  Buckets buckets;
  for (size_t decade = 1; decade <= limit; decade *= 10) {
    for (const size_t bound : {decade, 2 * decade, 5 * decade}) {
      if (bound <= limit) buckets.push_back(static_cast<double>(bound));
    }
  }
  return buckets;
}

double seconds(Progress::Time from, Progress::Time to) {
  return std::chrono::duration<double>(to - from).count();
}

// vLLM writes le="5.0", and some databases match a label as text.
std::string with_decimal_bounds(std::string_view text) {
  constexpr std::string_view kLabel = ",le=\"";
  std::string result;
  for (size_t at = text.find(kLabel); at != text.npos; at = text.find(kLabel)) {
    const size_t end = text.find_first_not_of("0123456789", at + kLabel.size());
    result.append(text.substr(0, end)).append(text[end] == '"' && text[end - 1] != '"' ? ".0" : "");
    text.remove_prefix(end);
  }
  return result.append(text);
}

double real(size_t count) { return static_cast<double>(count); }

}  // namespace

struct Metrics::State {
  const engine::Engine& engine;
  Labels labels;
  Buckets lengths = one_two_five(engine.executor().plan().max_model_len);
  prometheus::Registry registry{};

  Counter& counter(const std::string& name, const char* help, const Labels& own = {}) {
    return prometheus::BuildCounter()
        .Name("vllm:" + name + "_total")
        .Help(help)
        .Labels(labels)
        .Register(registry)
        .Add(own);
  }

  prometheus::Family<Gauge>& gauges(const std::string& name, const char* help) {
    return prometheus::BuildGauge()
        .Name("vllm:" + name)
        .Help(help)
        .Labels(labels)
        .Register(registry);
  }

  Gauge& gauge(const std::string& name, const char* help) { return gauges(name, help).Add({}); }

  Histogram& histogram(const std::string& name, const char* help, const Buckets& buckets) {
    return prometheus::BuildHistogram()
        .Name("vllm:" + name)
        .Help(help)
        .Labels(labels)
        .Register(registry)
        .Add({}, buckets);
  }

  Counter& ended(const char* reason) {
    return counter("request_success", "Sequences that have ended.", {{"finished_reason", reason}});
  }

  Gauge& running = gauge("num_requests_running", "Sequences that are being computed.");
  Gauge& waiting = gauge("num_requests_waiting", "Sequences in the queue.");
  Gauge& usage = gauge("kv_cache_usage_perc", "Share of the cache that sequences hold, up to 1.");
  Gauge& old_usage = gauge("gpu_cache_usage_perc", "The older name of kv_cache_usage_perc.");

  Counter& prompt_tokens = counter("prompt_tokens", "Prompt tokens taken in.");
  Counter& cached_tokens = counter("prompt_tokens_cached", "Prompt tokens found in the cache.");
  Counter& generated = counter("generation_tokens", "Tokens generated.");
  Counter& queries = counter("prefix_cache_queries", "Tokens looked up in the prefix cache.");
  Counter& hits = counter("prefix_cache_hits", "Tokens found in the prefix cache.");
  Counter& encoder_inputs =
      counter("pictures_encoded", "Images and pairs of frames that the tower encoded.");
  Counter& preemptions = counter("num_preemptions", "Times that a sequence gave up its cache.");
  Counter& draft_rounds = counter("spec_decode_num_drafts", "Times that drafts were checked.");
  Counter& drafts = counter("spec_decode_num_draft_tokens", "Drafts that were checked.");
  Counter& drafts_taken = counter("spec_decode_num_accepted_tokens", "Drafts that spared a step.");
  Counter& rejections = counter("admission_rejections", "Requests refused by a full queue.");
  std::array<Counter*, 3> endings{&ended("stop"), &ended("length"), &ended("error")};  // By reason.
  Counter& aborted = ended("abort");

  Histogram& first_token =
      histogram("time_to_first_token_seconds", "From arrival to the first token.", kFirstToken);
  Histogram& between_tokens =
      histogram("inter_token_latency_seconds", "From one token to the next.", kPerToken);
  Histogram& old_between_tokens = histogram(
      "time_per_output_token_seconds", "The older name of inter_token_latency_seconds.", kPerToken);
  Histogram& mean_between_tokens = histogram("request_time_per_output_token_seconds",
                                             "A sequence's mean time between tokens.", kPerToken);
  Histogram& whole =
      histogram("e2e_request_latency_seconds", "From arrival to the last token.", kPerRequest);
  Histogram& queue =
      histogram("request_queue_time_seconds", "From arrival to the first step.", kPerRequest);
  Histogram& prefill = histogram("request_prefill_time_seconds",
                                 "From the first step to the first token.", kPerRequest);
  Histogram& decode =
      histogram("request_decode_time_seconds", "From the first token to the last.", kPerRequest);
  Histogram& inference = histogram("request_inference_time_seconds",
                                   "From the first step to the last token.", kPerRequest);
  Histogram& prompt_length = histogram("request_prompt_tokens", "Tokens in a prompt.", lengths);
  Histogram& reply_length = histogram("request_generation_tokens", "Tokens in a reply.", lengths);
  Histogram& longest_reply = histogram("request_max_num_generation_tokens",
                                       "Tokens in a request's longest reply.", lengths);
  Histogram& max_tokens =
      histogram("request_params_max_tokens", "A request's max_tokens.", lengths);
  Histogram& n = histogram("request_params_n", "A request's n.", one_two_five(20));

  std::mutex mutex{};  // For sampling the engine, and for the last report.
  Stopwatch since_report{};
  double reported_prompt = 0;
  double reported_generated = 0;

  prometheus::Family<Gauge>& adapters =
      gauges("lora_requests_info", "The adapters in use, and the time of this sample.");
  Gauge* adapter_sample = nullptr;

  void sample_adapters(const engine::Load& load, size_t per_step) {
    const auto listed = [](const std::set<std::string>& names) {
      return text::repair_utf8(fmt::format("{}", fmt::join(names, ",")));
    };
    if (adapter_sample != nullptr) adapters.Remove(adapter_sample);
    adapter_sample = &adapters.Add({{"max_lora", std::to_string(per_step)},
                                    {"running_lora_adapters", listed(load.running_adapters)},
                                    {"waiting_lora_adapters", listed(load.waiting_adapters)}});
    adapter_sample->SetToCurrentTime();
  }

  void sample_engine() {
    const engine::Load load = engine.load();
    const loading::LoraOptions& lora = engine.executor().options().lora;
    if (lora.enabled) sample_adapters(load, lora.per_step());
    running.Set(real(load.running));
    waiting.Set(real(load.waiting));
    usage.Set(real(load.blocks_held) / real(engine.executor().plan().capacity.blocks));
    old_usage.Set(usage.Value());
    const auto raise = [](Counter& sum, size_t count) { sum.Increment(real(count) - sum.Value()); };
    raise(encoder_inputs, load.inputs_encoded);
    raise(preemptions, load.preemptions);
    raise(draft_rounds, load.drafts.rounds);
    raise(drafts, load.drafts.checked);
    raise(drafts_taken, load.drafts.taken);
  }
};

Metrics::Metrics(const engine::Engine& engine, const std::string& model_name)
    : state_(new State{engine, {{"engine", "0"}, {"model_name", text::repair_utf8(model_name)}}}) {
  const loading::Options& options = engine.executor().options();
  const size_t tokens = engine.executor().plan().capacity.cached_tokens();
  state_->gauges("cache_config_info", "The cache's settings.")
      .Add({{"block_size", std::to_string(options.block_size)},
            {"num_gpu_blocks", std::to_string(tokens / options.block_size)},
            {"cache_dtype",
             options.kv_cache_dtype ? std::string(name_of(*options.kv_cache_dtype)) : "auto"},
            {"enable_prefix_caching", options.enable_prefix_caching ? "True" : "False"}})
      .Set(1);
}

Metrics::~Metrics() = default;

void Metrics::record(const engine::Update& update, Progress& progress) {
  State& state = *state_;
  if (!std::exchange(progress.begun, true)) {
    progress.first_update = update.made;
    progress.cached_tokens = update.cached_tokens;
    state.prompt_tokens.Increment(real(progress.prompt_tokens));
    state.cached_tokens.Increment(real(update.cached_tokens));
    if (state.engine.executor().options().enable_prefix_caching)
      state.queries.Increment(real(progress.prompt_tokens));
    state.hits.Increment(real(update.cached_tokens));
    state.first_token.Observe(seconds(progress.arrived, update.made));
  } else if (update.token) {
    state.between_tokens.Observe(seconds(progress.last_update, update.made));
    state.old_between_tokens.Observe(seconds(progress.last_update, update.made));
  }
  progress.last_update = update.made;
  if (update.token) {
    ++progress.generated;
    state.generated.Increment();
  }
  if (!update.finish) return;

  progress.ended = true;
  const double decoding = seconds(progress.first_update, update.made);
  state.endings.at(static_cast<size_t>(update.finish->reason))->Increment();
  state.whole.Observe(seconds(progress.arrived, update.made));
  state.queue.Observe(seconds(progress.arrived, update.started));
  state.prefill.Observe(seconds(update.started, progress.first_update));
  state.decode.Observe(decoding);
  state.inference.Observe(seconds(update.started, update.made));
  state.mean_between_tokens.Observe(progress.generated > 1 ? decoding / real(progress.generated - 1)
                                                           : 0);
  state.prompt_length.Observe(real(progress.prompt_tokens));
  state.reply_length.Observe(real(progress.generated));
}

void Metrics::record_request(size_t n, size_t max_tokens, size_t longest_reply) {
  state_->n.Observe(real(n));
  state_->max_tokens.Observe(real(max_tokens));
  state_->longest_reply.Observe(real(longest_reply));
}

void Metrics::record_abort() { state_->aborted.Increment(); }
void Metrics::record_rejection() { state_->rejections.Increment(); }

std::string Metrics::text() {
  const std::lock_guard lock(state_->mutex);
  state_->sample_engine();
  return with_decimal_bounds(prometheus::TextSerializer().Serialize(state_->registry.Collect()));
}

void Metrics::log_activity() {
  State& state = *state_;
  const std::lock_guard lock(state.mutex);
  state.sample_engine();
  const double elapsed = std::exchange(state.since_report, {}).seconds();
  const double computed = state.prompt_tokens.Value() - state.cached_tokens.Value();
  const double prompt = computed - std::exchange(state.reported_prompt, computed);
  const double total = state.generated.Value();
  const double generated = total - std::exchange(state.reported_generated, total);
  if (prompt + generated + state.running.Value() == 0) return;
  log::info(
      "{:.1f} prompt and {:.1f} generated tokens/s; {} running, {} waiting; cache {:.1f}% in use, "
      "{:.1f}% hits",
      prompt / elapsed, generated / elapsed, state.running.Value(), state.waiting.Value(),
      100 * state.usage.Value(), 100 * state.hits.Value() / std::max(1.0, state.queries.Value()));
}

}  // namespace isoline::api
