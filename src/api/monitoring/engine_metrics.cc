#include "api/monitoring/engine_metrics.h"

#include <fmt/format.h>

#include "text/unicode.h"

namespace isoline::api {
namespace {

double real(size_t count) { return static_cast<double>(count); }

}  // namespace

EngineMetrics::EngineMetrics(prometheus::Registry& registry, const engine::EngineGroup& engine,
                             Labels labels)
    : registry_(registry), engine_(engine), labels_(std::move(labels)) {
  const loading::Options& options = engine.model().options();
  const size_t tokens = engine.model().plan().capacity.cached_tokens();
  gauge("cache_config_info", "The cache's settings.",
        {{"block_size", std::to_string(options.block_size)},
         {"num_gpu_blocks", std::to_string(tokens / options.block_size)},
         {"cache_dtype",
          options.kv_cache_dtype ? std::string(name_of(*options.kv_cache_dtype)) : "auto"},
         {"enable_prefix_caching", options.enable_prefix_caching ? "True" : "False"}})
      .Set(1);
  for (size_t position = 0; position < options.speculation.most_drafts(); ++position) {
    taken_by_position_.push_back(&counter("spec_decode_num_accepted_tokens_per_pos",
                                          "Those drafts, by their place among a step's.",
                                          {{"position", std::to_string(position)}}));
  }
}

EngineMetrics::Buckets EngineMetrics::one_two_five(size_t limit) {
  Buckets buckets;
  for (size_t decade = 1; decade <= limit; decade *= 10) {
    for (const size_t bound : {decade, 2 * decade, 5 * decade}) {
      if (bound <= limit) buckets.push_back(real(bound));
    }
  }
  return buckets;
}

prometheus::Labels EngineMetrics::with(Labels own) const {
  own.insert(labels_.begin(), labels_.end());
  return own;
}

prometheus::Counter& EngineMetrics::counter(const std::string& name, const char* help,
                                            const Labels& own) {
  return prometheus::BuildCounter()
      .Name("vllm:" + name + "_total")
      .Help(help)
      .Register(registry_)
      .Add(with(own));
}

prometheus::Family<prometheus::Gauge>& EngineMetrics::gauges(const std::string& name,
                                                             const char* help) {
  return prometheus::BuildGauge().Name("vllm:" + name).Help(help).Register(registry_);
}

prometheus::Gauge& EngineMetrics::gauge(const std::string& name, const char* help,
                                        const Labels& own) {
  return gauges(name, help).Add(with(own));
}

prometheus::Histogram& EngineMetrics::histogram(const std::string& name, const char* help,
                                                const Buckets& buckets) {
  return prometheus::BuildHistogram()
      .Name("vllm:" + name)
      .Help(help)
      .Register(registry_)
      .Add(labels_, buckets);
}

prometheus::Counter* EngineMetrics::ended(const char* reason) {
  return &counter("request_success", "Sequences that have ended.", {{"finished_reason", reason}});
}

prometheus::Counter& EngineMetrics::by_source(const char* source) {
  return counter("prompt_tokens_by_source", "Prompt tokens, by where their keys came from.",
                 {{"source", source}});
}

prometheus::Gauge* EngineMetrics::sleep_state(const char* state) {
  return &gauge("engine_sleep_state", "1 for the state that the engine is in.",
                {{"sleep_state", state}});
}

void EngineMetrics::record(const engine::Update& update, Progress& progress) {
  progress.replica = update.replica;
  if (update.token) ++progress.generated;
  if (update.is_resumed) ++progress.resumed;
  if (update.is_resumed && !update.finish) return;
  if (!std::exchange(progress.begun, true)) {
    record_first(update, progress);
  } else if (update.token) {
    between_tokens_.Observe(seconds_between(progress.last_update, update.made));
    old_between_tokens_.Observe(seconds_between(progress.last_update, update.made));
  }
  progress.last_update = update.made;
  if (update.token && !update.is_resumed) generated_.Increment();
  if (update.finish) record_last(update, progress);
}

void EngineMetrics::record_first(const engine::Update& update, Progress& progress) {
  progress.started = update.started;
  progress.first_update = update.made;
  progress.cached_tokens = update.cached_tokens;
  const size_t here = update.cached_tokens - update.loaded_tokens;
  prompt_tokens_.Increment(real(progress.prompt_tokens));
  cached_tokens_.Increment(real(update.cached_tokens));
  computed_here_.Increment(real(progress.prompt_tokens - update.cached_tokens));
  cached_here_.Increment(real(here));
  loaded_.Increment(real(update.loaded_tokens));
  if (engine_.model().options().enable_prefix_caching)
    queries_.Increment(real(progress.prompt_tokens));
  hits_.Increment(real(here));
  if (engine_.offloads()) offload_queries_.Increment(real(progress.prompt_tokens - here));
  offload_hits_.Increment(real(update.loaded_tokens));
  first_token_.Observe(seconds_between(progress.arrived, update.made));
}

void EngineMetrics::record_last(const engine::Update& update, const Progress& progress) {
  const double decoding = seconds_between(progress.first_update, update.made);
  const size_t generated = progress.generated - progress.resumed;
  endings_.at(static_cast<size_t>(update.finish->reason))->Increment();
  whole_.Observe(seconds_between(progress.arrived, update.made));
  queue_.Observe(seconds_between(progress.arrived, progress.started));
  prefill_.Observe(seconds_between(progress.started, progress.first_update));
  decode_.Observe(decoding);
  inference_.Observe(seconds_between(progress.started, update.made));
  mean_between_tokens_.Observe(generated > 1 ? decoding / real(generated - 1) : 0);
  prompt_length_.Observe(real(progress.prompt_tokens));
  computed_length_.Observe(real(progress.prompt_tokens - progress.cached_tokens));
  reply_length_.Observe(real(generated));
  own_preemptions_.Observe(real(update.preemptions));
}

void EngineMetrics::record_request(size_t n, size_t max_tokens, size_t longest_reply) {
  n_.Observe(real(n));
  max_tokens_.Observe(real(max_tokens));
  longest_reply_.Observe(real(longest_reply));
}

void EngineMetrics::add_activity(Activity& total) const {
  total.computed += computed_here_.Value();
  total.generated += generated_.Value();
  total.queries += queries_.Value();
  total.hits += cached_tokens_.Value();
}

void EngineMetrics::sample(const engine::Load& load, std::optional<int> sleep_level) {
  if (engine_.model().options().lora.enabled) sample_adapters(load);
  running_.Set(real(load.running));
  waiting_.Set(real(load.waiting));
  usage_.Set(real(load.blocks_held) / real(engine_.model().plan().capacity.blocks));
  old_usage_.Set(usage_.Value());
  sleep_states_[0]->Set(sleep_level ? 0 : 1);
  for (const int level : {1, 2}) sleep_states_[level]->Set(sleep_level == level ? 1 : 0);
  if (std::exchange(restarts_, load.restarts) != load.restarts) counted_ = {};
  sample_totals(load.totals);
}

void EngineMetrics::sample_totals(const engine::Totals& now) {
  const engine::Totals before = std::exchange(counted_, now);
  preemptions_.Increment(real(now.preemptions - before.preemptions));
  encoder_queries_.Increment(real(now.encoder_queries - before.encoder_queries));
  encoder_hits_.Increment(real(now.encoder_hits - before.encoder_hits));
  encoded_.Increment(real(now.inputs_encoded - before.inputs_encoded));
  not_finite_.Increment(real(now.not_finite - before.not_finite));
  draft_rounds_.Increment(real(now.drafts.rounds - before.drafts.rounds));
  drafts_.Increment(real(now.drafts.checked - before.drafts.checked));
  drafts_taken_.Increment(real(now.drafts.taken - before.drafts.taken));
  for (size_t i = 0; i < taken_by_position_.size(); ++i) {
    taken_by_position_[i]->Increment(
        real(now.drafts.taken_by_position.at(i) - before.drafts.taken_by_position.at(i)));
  }
  std::vector<double> steps;
  for (size_t i = 0; i < now.steps.size(); ++i)
    steps.push_back(real(now.steps[i] - before.steps[i]));
  step_tokens_.ObserveMultiple(steps, real(now.step_tokens - before.step_tokens));
}

void EngineMetrics::sample_adapters(const engine::Load& load) {
  const auto listed = [](const std::set<std::string>& names) {
    return text::repair_utf8(fmt::format("{}", fmt::join(names, ",")));
  };
  if (adapter_sample_ != nullptr) adapters_.Remove(adapter_sample_);
  adapter_sample_ =
      &adapters_.Add(with({{"max_lora", std::to_string(engine_.model().options().lora.per_step())},
                           {"running_lora_adapters", listed(load.running_adapters)},
                           {"waiting_lora_adapters", listed(load.waiting_adapters)}}));
  adapter_sample_->SetToCurrentTime();
}

}  // namespace isoline::api
