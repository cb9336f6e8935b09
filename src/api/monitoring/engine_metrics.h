#pragma once

#include <prometheus/counter.h>
#include <prometheus/gauge.h>
#include <prometheus/histogram.h>
#include <prometheus/registry.h>

#include "api/monitoring/progress.h"
#include "engine/replicas/engine_group.h"

namespace isoline::api {

// The vllm:* metrics of one replica.
class EngineMetrics {
 public:
  struct Activity {
    double computed = 0;  // Prompt tokens.
    double generated = 0;
    double queries = 0;
    double hits = 0;
  };

  EngineMetrics(prometheus::Registry& registry, const engine::EngineGroup& engine,
                prometheus::Labels labels);

  // Any thread may call these.
  void record(const engine::Update& update, Progress& progress);
  void record_request(size_t n, size_t max_tokens, size_t longest_reply);
  void record_abort() { endings_.back()->Increment(); }
  void record_rejection() { rejections_.Increment(); }
  void add_activity(Activity& total) const;

  // One thread at a time.
  void sample(const engine::Load& load, std::optional<int> sleep_level);

 private:
  using Buckets = prometheus::Histogram::BucketBoundaries;
  using Counter = prometheus::Counter;
  using Gauge = prometheus::Gauge;
  using Histogram = prometheus::Histogram;
  using Labels = prometheus::Labels;

  // vLLM's, so that histograms of both servers can be added up.
  static inline const Buckets kFirstToken{0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1,
                                          0.25,  0.5,   0.75, 1,    2.5,  5,    7.5,  10,
                                          20,    40,    80,   160,  640,  2560};
  static inline const Buckets kPerToken{0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5,
                                        0.75, 1,     2.5,  5,     7.5, 10,   20,  40,  80};
  static inline const Buckets kPerRequest{0.3, 0.5, 0.8, 1,  1.5, 2,   2.5, 5,   10,   15,  20,
                                          30,  40,  50,  60, 120, 240, 480, 960, 1920, 7680};
  static Buckets one_two_five(size_t limit);

  Labels with(Labels own) const;
  Counter& counter(const std::string& name, const char* help, const Labels& own = {});
  prometheus::Family<Gauge>& gauges(const std::string& name, const char* help);
  Gauge& gauge(const std::string& name, const char* help, const Labels& own = {});
  Histogram& histogram(const std::string& name, const char* help, const Buckets& buckets);
  Counter* ended(const char* reason);
  Counter& by_source(const char* source);
  Gauge* sleep_state(const char* state);
  void record_first(const engine::Update& update, Progress& progress);
  void record_last(const engine::Update& update, const Progress& progress);
  void sample_totals(const engine::Totals& now);
  void sample_adapters(const engine::Load& load);

  prometheus::Registry& registry_;
  const engine::EngineGroup& engine_;
  Labels labels_;
  Buckets lengths_ = one_two_five(engine_.model().plan().max_model_len);
  engine::Totals counted_;
  size_t restarts_ = 0;

  Gauge& running_ = gauge("num_requests_running", "Sequences that are being computed.");
  Gauge& waiting_ = gauge("num_requests_waiting", "Sequences in the queue.");
  Gauge& usage_ = gauge("kv_cache_usage_perc", "Share of the cache that sequences hold, up to 1.");
  Gauge& old_usage_ = gauge("gpu_cache_usage_perc", "The older name of kv_cache_usage_perc.");
  std::array<Gauge*, 3> sleep_states_{sleep_state("awake"), sleep_state("weights_offloaded"),
                                      sleep_state("discard_all")};  // By level.
  prometheus::Family<Gauge>& adapters_ =
      gauges("lora_requests_info", "The adapters in use, and the time of this sample.");
  Gauge* adapter_sample_ = nullptr;

  Counter& prompt_tokens_ = counter("prompt_tokens", "Prompt tokens taken in.");
  Counter& cached_tokens_ = counter("prompt_tokens_cached", "Prompt tokens found in the cache.");
  Counter& computed_here_ = by_source("local_compute");
  Counter& cached_here_ = by_source("local_cache_hit");
  Counter& loaded_ = by_source("external_kv_transfer");
  Counter& generated_ = counter("generation_tokens", "Tokens generated.");
  Counter& queries_ = counter("prefix_cache_queries", "Tokens looked up in the prefix cache.");
  Counter& hits_ = counter("prefix_cache_hits", "Tokens found in the prefix cache.");
  Counter& offload_queries_ =
      counter("external_prefix_cache_queries", "Tokens looked up among the offloaded prefixes.");
  Counter& offload_hits_ = counter("external_prefix_cache_hits", "Tokens loaded from those.");
  Counter& encoder_queries_ =
      counter("mm_cache_queries", "Images and pairs of frames looked up in the encoder cache.");
  Counter& encoder_hits_ = counter("mm_cache_hits", "Those that were found.");
  Counter& encoded_ =
      counter("pictures_encoded", "Images and pairs of frames that the tower encoded.");
  Counter& preemptions_ = counter("num_preemptions", "Times that a sequence gave up its cache.");
  Counter& not_finite_ = counter("corrupted_requests", "Sequences whose logits were not finite.");
  Counter& draft_rounds_ = counter("spec_decode_num_drafts", "Times that drafts were checked.");
  Counter& drafts_ = counter("spec_decode_num_draft_tokens", "Drafts that were checked.");
  Counter& drafts_taken_ = counter("spec_decode_num_accepted_tokens", "Drafts that spared a step.");
  std::vector<Counter*> taken_by_position_;
  Counter& rejections_ = counter("admission_rejections", "Requests refused by a full queue.");
  std::array<Counter*, 4> endings_{ended("stop"), ended("length"), ended("error"),
                                   ended("abort")};  // By Finish::Reason.

  Histogram& first_token_ =
      histogram("time_to_first_token_seconds", "From arrival to the first token.", kFirstToken);
  Histogram& between_tokens_ =
      histogram("inter_token_latency_seconds", "From one token to the next.", kPerToken);
  Histogram& old_between_tokens_ = histogram(
      "time_per_output_token_seconds", "The older name of inter_token_latency_seconds.", kPerToken);
  Histogram& mean_between_tokens_ = histogram("request_time_per_output_token_seconds",
                                              "A sequence's mean time between tokens.", kPerToken);
  Histogram& whole_ =
      histogram("e2e_request_latency_seconds", "From arrival to the last token.", kPerRequest);
  Histogram& queue_ =
      histogram("request_queue_time_seconds", "From arrival to the first step.", kPerRequest);
  Histogram& prefill_ = histogram("request_prefill_time_seconds",
                                  "From the first step to the first token.", kPerRequest);
  Histogram& decode_ =
      histogram("request_decode_time_seconds", "From the first token to the last.", kPerRequest);
  Histogram& inference_ = histogram("request_inference_time_seconds",
                                    "From the first step to the last token.", kPerRequest);
  Histogram& prompt_length_ = histogram("request_prompt_tokens", "Tokens in a prompt.", lengths_);
  Histogram& computed_length_ = histogram("request_prefill_kv_computed_tokens",
                                          "Tokens in a prompt that no cache had.", lengths_);
  Histogram& reply_length_ = histogram("request_generation_tokens", "Tokens in a reply.", lengths_);
  Histogram& longest_reply_ = histogram("request_max_num_generation_tokens",
                                        "Tokens in a request's longest reply.", lengths_);
  Histogram& max_tokens_ =
      histogram("request_params_max_tokens", "A request's max_tokens.", lengths_);
  Histogram& n_ = histogram("request_params_n", "A request's n.", one_two_five(20));
  Histogram& own_preemptions_ =
      histogram("request_num_preemptions", "Times that one sequence gave up its cache.",
                {1, 2, 3, 4, 5, 10, 20});
  Histogram& step_tokens_ =
      histogram("iteration_tokens_total", "Tokens in a step.",
                {engine::Totals::kStepSizes.begin(), engine::Totals::kStepSizes.end()});
};

}  // namespace isoline::api
