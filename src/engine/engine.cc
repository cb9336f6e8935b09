#include "engine/engine.h"

#include <pthread.h>

#include <algorithm>

#include "base/log.h"
#include "base/stopwatch.h"
#include "engine/events/cache_events.h"
#include "engine/ngram_features.h"

namespace isoline::engine {
namespace {

using Clock = std::chrono::steady_clock;

// A cancellation wakes nobody, so an engine that waits for an encoder input looks for one this
// often.
constexpr std::chrono::milliseconds kCancellationDelay{50};
// No request may come to an engine that reports a failure, so it tries a step by itself this often.
constexpr std::chrono::seconds kProbeInterval{1};

}  // namespace

Engine::Engine(loading::Executor& executor, EngineLinks links)
    : executor_(executor),
      links_(std::move(links)),
      adapters_(executor, [this] { wake_up(); }),
      adapter_feed_(adapters_),
      encoder_cache_(executor.encoder() == nullptr
                         ? nullptr
                         : std::make_unique<EncoderCacheManager>(
                               *executor.encoder(), executor.options().media.cache_bytes,
                               [this] { wake_up(); },
                               graph::sees_whole_images(executor.source().model.graph))),
      scheduler_(executor.plan().capacity, executor.options().max_num_seqs, scheduling_rules()),
      speculator_(Speculator::make(executor)),
      slow_reader_([this] { wake_up(); }),
      overlaps_steps_(executor.options().overlaps_steps() &&
                      executor.source().model.ngrams.empty() &&
                      !(speculator_ && speculator_->runs_a_network())) {
  if (links_.prefix_store) {
    offloader_ = std::make_unique<Offloader>(links_.prefix_store, executor, scheduler_.blocks(),
                                             [this] { wake_up(); });
  }
  if (links_.events != nullptr) {
    events_ = std::make_unique<CacheEvents>(*links_.events, model_, jobs_);
    scheduler_.blocks().add_observer(*events_);
  }
  thread_ = std::thread([this] { serve(); });
}

SchedulingRules Engine::scheduling_rules() {
  const loading::Options& options = executor_.options();
  SchedulingRules rules{.max_adapters = options.lora.per_step()};
  const bool may_cut = !executor_.plan().capacity.whole_sequences;
  if (options.enable_prefix_caching && may_cut) rules.reuse_unit = options.block_size;
  if (options.long_prefill_token_threshold > 0 && may_cut)
    rules.longest_chunk = options.long_prefill_token_threshold;
  if (options.lora.enabled)
    rules.keep_ready = std::bind_front(&AdapterFeed::keep_ready, &adapter_feed_);
  rules.ready_until = [this](const Sequence& sequence, size_t end) {
    return encoder_cache_->ready_until(sequence, end, adapter_feed_.weights_of(sequence).encoder);
  };
  if (links_.prefix_store) {
    rules.awaits_load = [this](Sequence& sequence, size_t cached) {
      return offloader_->awaits_load(sequence, cached);
    };
  }
  return rules;
}

void Engine::wake_up() {
  const std::lock_guard lock(mutex_);
  woken_ = true;
  wake_.notify_one();
}

Engine::~Engine() {
  adapters_.stop();
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  wake_.notify_one();
  thread_.join();
}

Load Engine::load() const {
  const std::lock_guard lock(mutex_);
  return load_;
}

std::optional<std::string> Engine::failure() const {
  if (std::optional<std::string> lasting = executor_.failure()) return lasting;
  const std::lock_guard lock(mutex_);
  return step_failure_;
}

void Engine::add(std::vector<Job> jobs) {
  const std::lock_guard lock(mutex_);
  for (Job& job : jobs) {
    ++load_.waiting;
    load_.prompt_tokens += job.unread_prompt;
    arrivals_.push_back(std::move(job));
  }
  wake_.notify_one();
}

std::vector<Job> Engine::take_back() {
  std::unique_lock lock(mutex_);
  std::future<std::vector<Job>> jobs = taking_back_.emplace().get_future();
  lock.unlock();
  wake_.notify_one();
  return jobs.get();
}

void Engine::reset_prefix_cache() {
  const std::lock_guard lock(mutex_);
  resetting_ = woken_ = true;
  wake_.notify_one();
}

void Engine::serve() {
  ::pthread_setname_np(::pthread_self(), "isoline-engine");  // For profilers.
  while (take_arrivals()) {
    drop_cancelled();
    attempt([&] {
      post_deferred();
      if (!jobs_.empty() || in_flight_) run_step();
    });
    if (offloader_) offloader_->advance(steps_, steps_ - (in_flight_ ? 1 : 0));
    if (jobs_.empty()) on_idle();
    deliver();
  }
  wind_down();
}

void Engine::attempt(const std::function<void()>& work) {
  try {
    work();
  } catch (const Error& error) {
    fail_jobs(error.what(), /*can_go_on=*/true);
  } catch (const std::exception& error) {  // It may have struck while a job took its token.
    fail_jobs(error.what(), /*can_go_on=*/false);
  }
  if (!in_flight_) turn_ = {};
}

void Engine::fail_jobs(const std::string& message, bool can_go_on) {
  in_flight_.reset();
  set_step_failure(message);
  if (can_go_on && links_.fail_over) {
    std::vector<Job> jobs = evacuate();
    for (Job& job : jobs) ++job.failed_steps;
    links_.fail_over(jobs);
    for (Job& job : jobs)
      outbox_.emplace_back(job.listener,
                           last_update(links_.replica, Finish::Reason::kError, message));
  }
  while (!jobs_.empty()) end_with_error(jobs_.begin()->first, message);
  forget_prefixes();  // The failed steps had already offered their blocks.
}

// No step may be in flight. The updates go out first, so that another engine's come after them.
std::vector<Job> Engine::evacuate() {
  while (std::ranges::any_of(jobs_, [](const auto& entry) { return entry.second.deferred; })) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
    post_deferred();
  }
  std::vector<Job> jobs;
  while (!jobs_.empty()) {
    Job job = retire(jobs_.begin()->second);
    job.work->sequence().leave_engine();
    if (!job.ended) jobs.push_back(std::move(job));
  }
  std::ranges::sort(jobs, {}, [](const Job& job) { return job.work->sequence().ticket; });
  deliver();
  return jobs;
}

void Engine::forget_prefixes() {
  if (events_) events_->clear();
  scheduler_.forget_prefixes();
}

void Engine::wind_down() {
  while (!jobs_.empty()) end_with_error(jobs_.begin()->first, "the engine is shutting down");
  if (in_flight_) attempt([&] { finish_in_flight(); });
  deliver();
  while (offloader_ && (offloader_->advance(steps_, steps_), !offloader_->is_idle())) {
    std::unique_lock lock(mutex_);
    wake_.wait(lock, [&] { return std::exchange(woken_, false); });
  }
  deliver();
}

void Engine::on_idle() {
  adapter_feed_.release_all();
  if (offloader_ && !offloader_->is_idle()) return;
  const size_t held = executor_.plan().capacity.blocks - scheduler_.free_blocks();
  if (held > 0) log::error("{} blocks of the cache are held by no request, which is a bug", held);
}

bool Engine::has_news() const { return stopping_ || woken_ || taking_back_ || !arrivals_.empty(); }

// Faulting in the cache's pages can take a tenth of a prefill on a virtual machine. So idle time
// readies as many blocks as the cache has just grown by, up to what one step fills.
void Engine::prefault_blocks(std::unique_lock<std::mutex>& lock) {
  const BlockPool& pool = scheduler_.blocks().pool();
  const backends::Capacity& capacity = executor_.plan().capacity;
  const size_t growth = pool.ever_used() - std::exchange(blocks_used_before_, pool.ever_used());
  const Range blocks =
      pool.unused_among_next(std::min(growth, capacity.blocks_for(capacity.tokens)));
  for (size_t block = blocks.first; block < blocks.end() && !has_news(); ++block) {
    lock.unlock();
    executor_.backend().prefault_block(static_cast<backends::BlockId>(block));
    lock.lock();
  }
}

// Waits for work. Returns false when the engine is to stop.
bool Engine::take_arrivals() {
  std::unique_lock lock(mutex_);
  const auto is_due = [&] { return has_news(); };
  const bool is_idle = jobs_.empty() && !in_flight_;
  if (is_idle && step_failure_) {
    if (!wake_.wait_for(lock, kProbeInterval, is_due)) arrivals_.push_back(make_probe());
  } else if (is_idle) {
    prefault_blocks(lock);
    wake_.wait(lock, is_due);
  } else if (stalled_ && !in_flight_) {
    wake_.wait_for(lock, kCancellationDelay, is_due);
  }
  woken_ = false;
  if (std::exchange(resetting_, false)) {
    forget_prefixes();
    if (encoder_cache_) encoder_cache_->worker().forget_results();
  }
  for (Job& job : std::exchange(arrivals_, {})) admit(std::move(job));
  auto taker = std::exchange(taking_back_, std::nullopt);
  const bool goes_on = !stopping_;
  lock.unlock();
  if (taker && in_flight_) attempt([&] { finish_in_flight(); });
  if (taker) taker->set_value(evacuate());
  return goes_on;
}

void Engine::admit(Job arrival) {
  Sequence& sequence = arrival.work->sequence();
  Job& job = jobs_.emplace(&sequence, std::move(arrival)).first->second;
  adapter_feed_.add(sequence, job.adapter);
  if (encoder_cache_) encoder_cache_->add(sequence, job.encoder_inputs);
  scheduler_.add(sequence);
  for (Update& update : std::exchange(job.resumed, {})) post(&sequence, std::move(update));
  if (job.ended) retire(job);
}

Job Engine::make_probe() {
  Request request{.prompt = {0}};
  request.params.seed = 0;
  request.params.prompt_only = true;
  Job job = Admission(model_).make_job(std::move(request), [](const Update& /*update*/) {}, {});
  job.unread_prompt = 0;
  job.failed_steps = loading::ParallelOptions::kMaxReplicas;  // No other replica is to take it.
  return job;
}

void Engine::set_step_failure(std::optional<std::string> message) {
  if (message == step_failure_) return;  // No other thread writes it.
  message ? log::error("a step failed: {}", *message) : log::info("steps succeed again");
  const std::lock_guard lock(mutex_);
  step_failure_ = std::move(message);
}

void Engine::post_deferred() {
  for (auto& [work, failure, sample] : slow_reader_.take_results()) {
    const auto found = jobs_.find(&work->sequence());
    if (found == jobs_.end()) continue;
    found->second.deferred = false;
    post(found->first, failure ? Update{.finish = failure} : *work->advance(std::move(sample)));
    if (found->second.ended) retire(found->second);
  }
}

void Engine::drop_cancelled() {
  for (auto job = jobs_.begin(); job != jobs_.end();) {
    Job& candidate = job++->second;
    if (candidate.cancellation.cancelled()) retire(candidate);
  }
}

// With a step in flight, the next is planned and submitted before that one's samples are read, so
// the device never waits for the host.
void Engine::run_step() {
  std::unique_ptr<Batch> next = !in_flight_ || may_run_ahead() ? plan_step() : nullptr;
  if (!next) {
    if (in_flight_) finish_in_flight();
    return;
  }
  deliver();  // A long step should show in the load.

  if (!in_flight_) {
    turn_ = executor_.take_backend();
    step_time_ = {};
  }
  ++steps_;
  totals_.count_step(next->step().tokens.size());
  executor_.runner().submit(next->step());
  const std::unique_ptr<Batch> previous = std::exchange(in_flight_, std::move(next));
  if (previous) read(*previous);
  scheduler_.commit();
  if (previous) retire_ended(*previous);
  in_flight_->request_samples(executor_.runner(), executor_.spare_pool());
  if (!overlaps_steps_ || in_flight_->has_drafts()) finish_in_flight();
}

// Drafts follow a token that is known, and an adapter's self-check needs the backend to itself.
bool Engine::may_run_ahead() const { return !has_new_drafts_ && !executor_.is_backend_wanted(); }

// Null if there is nothing to run. A step may hold only the copies for a sequence that waits.
std::unique_ptr<Batch> Engine::plan_step() {
  if (encoder_cache_) encoder_cache_->release_unneeded();
  const std::span<const ScheduledSeq> plan = scheduler_.plan();
  auto batch = std::make_unique<Batch>(jobs_, plan, scheduler_.copies(), adapter_feed_);
  if (encoder_cache_) encoder_cache_->fill(batch->step(), batch->scheduled());
  if (const models::Model& model = executor_.source().model; !model.ngrams.empty())
    add_ngram_features(model, batch->scheduled(), batch->step(), executor_.spare_pool());
  const Clock::time_point now = Clock::now();
  for (const ScheduledSeq& scheduled : plan) {
    if (auto& started = jobs_.at(scheduled.sequence).started; !started) started = now;
  }
  stalled_ = plan.empty() && !in_flight_;
  end_failed(adapter_feed_.failures(), *batch);
  if (encoder_cache_) end_failed(encoder_cache_->failures(), *batch);
  report_preemptions();
  return plan.empty() && batch->step().copies.empty() ? nullptr : std::move(batch);
}

void Engine::read(Batch& batch) {
  batch.read_samples(executor_.runner(), executor_.spare_pool(), slow_reader_,
                     std::bind_front(&Engine::post, this));
  set_step_failure(std::nullopt);
  totals_.not_finite += batch.not_finite();
  if (batch.has_drafts()) scheduler_.settle_drafts();
  if (!speculator_) return;
  std::vector<DraftRequest> requests = batch.draft_requests();
  speculator_->follow(batch.step(), std::exchange(step_time_, {}).seconds(), requests);
  has_new_drafts_ = std::ranges::any_of(
      requests, [](const DraftRequest& request) { return !request.sequence().drafts.empty(); });
}

void Engine::finish_in_flight() {
  const std::unique_ptr<Batch> batch = std::move(in_flight_);
  read(*batch);
  retire_ended(*batch);
}

void Engine::retire_ended(const Batch& batch) {
  for (const ScheduledSeq& scheduled : batch.scheduled()) {
    const auto found = jobs_.find(scheduled.sequence);
    if (found != jobs_.end() && found->second.ended) retire(found->second);
  }
}

void Engine::end_failed(const Failures& failures, const Batch& planned) {
  for (const auto& [sequence, message] : failures) {
    // A sequence in the step has its failed encoder input still ahead, and fails after the step.
    if (std::ranges::count(planned.scheduled(), sequence, &ScheduledSeq::sequence) > 0) continue;
    end_with_error(sequence, message);
    stalled_ = false;
  }
}

void Engine::report_preemptions() {
  if (scheduler_.preemptions() < next_preemption_report_) return;
  log::warning(
      "the cache is full, and sequences have been preempted {} times; replies are unchanged, "
      "but a larger --kv-cache-memory-bytes would speed them up",
      scheduler_.preemptions());
  next_preemption_report_ = 10 * scheduler_.preemptions();
}

void Engine::post(Sequence* sequence, Update update) {
  Job& job = jobs_.at(sequence);
  if (!update.is_resumed) prompt_tokens_read_ += std::exchange(job.unread_prompt, 0);
  update.replica = links_.replica;
  update.cached_tokens = std::min(sequence->reused.value_or(0), job.prompt_size);
  update.loaded_tokens = update.cached_tokens -
                         std::min(update.cached_tokens, sequence->before_load.value_or(SIZE_MAX));
  update.preemptions = sequence->preemptions;
  update.made = Clock::now();
  update.started = job.started.value_or(update.made);
  job.ended = update.finish.has_value();
  if (job.ended && sequence->hand_over) {
    hand_overs_.push_back({sequence->hand_over, job.listener, std::move(update)});
  } else {
    outbox_.emplace_back(job.listener, std::move(update));
  }
}

void Engine::end_with_error(Sequence* sequence, std::string message) {
  Job& job = jobs_.at(sequence);
  if (!job.ended) post(sequence, {.finish = Finish{Finish::Reason::kError, std::move(message)}});
  retire(job);
}

Job Engine::retire(Job& job) {
  prompt_tokens_read_ += job.unread_prompt;
  Sequence& sequence = job.work->sequence();
  if (offloader_) offloader_->remove(sequence);
  scheduler_.remove(sequence);
  if (job.ended) sequence.hand_over.reset();
  adapter_feed_.remove(sequence);
  if (encoder_cache_) encoder_cache_->remove(sequence);
  if (speculator_) speculator_->forget(sequence);
  return std::move(jobs_.extract(&sequence).mapped());
}

void Engine::deliver() {
  if (events_) events_->flush();
  totals_.preemptions = scheduler_.preemptions();
  if (speculator_) totals_.drafts = speculator_->counts();
  if (encoder_cache_) {
    totals_.encoder_queries = encoder_cache_->worker().queries();
    totals_.encoder_hits = encoder_cache_->worker().hits();
    totals_.inputs_encoded = encoder_cache_->worker().inputs_encoded();
  }
  Load now{.running = scheduler_.running(),
           .blocks_held = executor_.plan().capacity.blocks - scheduler_.free_blocks(),
           .totals = totals_};
  adapter_feed_.list_names(now.running_adapters, now.waiting_adapters);
  {
    const std::lock_guard lock(mutex_);
    now.waiting = scheduler_.waiting() + arrivals_.size();
    now.prompt_tokens = load_.prompt_tokens - std::exchange(prompt_tokens_read_, 0);
    load_ = std::move(now);
  }
  for (auto& [listener, update] : outbox_) listener(std::move(update));
  outbox_.clear();
  hand_overs_.remove_if([](HandOver& each) {
    if (each.saves.expired()) each.listener(std::move(each.update));
    return each.saves.expired();
  });
}

}  // namespace isoline::engine
