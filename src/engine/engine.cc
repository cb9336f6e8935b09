#include "engine/engine.h"

#include <pthread.h>

#include <algorithm>
#include <random>
#include <set>

#include "base/error.h"
#include "base/log.h"
#include "base/random.h"
#include "base/stopwatch.h"
#include "engine/embedding.h"
#include "engine/generation.h"

namespace isoline::engine {
namespace {

// A cancellation wakes nobody, so an engine that waits for a picture looks for one this often.
constexpr std::chrono::milliseconds kCancellationDelay{50};

// min_tokens forbids the stop tokens for a while, and something must be left to choose.
void check_a_token_is_left(const SamplingParams& params, const Language& language,
                           size_t vocabulary_size) {
  if (params.min_tokens == 0) return;
  std::set<TokenId> stops(params.stop_token_ids.begin(), params.stop_token_ids.end());
  if (!params.ignore_eos) stops.insert(language.end_tokens().begin(), language.end_tokens().end());
  const bool none_left = params.allowed_token_ids.empty()
                             ? stops.size() == vocabulary_size
                             : std::ranges::all_of(params.allowed_token_ids,
                                                   [&](TokenId id) { return stops.contains(id); });
  if (none_left) {
    throw InputError("min_tokens cannot be met: every allowed token stops the reply", "min_tokens");
  }
}

void check_pictures(const Request& request, size_t most_tokens) {
  size_t end = 0;
  for (const auto& [first, picture] : request.pictures) {
    if (picture->tokens() > most_tokens || first < end ||
        first + picture->tokens() > request.prompt.size()) {
      throw InputError("a picture does not fit the model, or its place in the prompt", "prompt");
    }
    end = first + picture->tokens();
  }
}

}  // namespace

Engine::Engine(Runtime& runtime)
    : runtime_(runtime),
      base_seed_(runtime.options().seed.value_or(std::random_device()())),
      adapters_(runtime, [this] { nudge(); }),
      pictures_(runtime.vision() == nullptr
                    ? nullptr
                    : std::make_unique<PictureFeed>(*runtime.vision(),
                                                    runtime.options().media.cache_bytes,
                                                    [this] { nudge(); })),
      scheduler_(runtime.plan().capacity, runtime.options().max_num_seqs, scheduling_rules()),
      speculator_(Speculator::make(runtime)),
      samplers_(runtime.pool().size(), Sampler(backends::cpu::select_kernels())),
      thread_([this] { serve(); }) {}

SchedulingRules Engine::scheduling_rules() {
  const Options& options = runtime_.options();
  SchedulingRules rules{.max_adapters = options.lora.per_step()};
  if (options.enable_prefix_caching) rules.reuse_unit = options.block_size;
  if (options.lora.enabled) rules.keep_ready = std::bind_front(&Engine::keep_ready, this);
  rules.ready_until = [this](const Sequence& sequence, size_t end) {
    const bool adapts = sequence.adapter != kBaseModel;
    return pictures_->ready_until(sequence, end,
                                  adapts ? weights_.at(sequence.adapter).weights->tower : nullptr);
  };
  return rules;
}

void Engine::nudge() {
  const std::lock_guard lock(mutex_);
  nudged_ = true;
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

void Engine::validate(const Request& request) const {
  const Options& options = runtime_.options();
  const size_t limit = runtime_.plan().max_model_len;
  const size_t size = request.prompt.size();
  const bool replies = !runtime_.source().pooling && !request.params.prompt_only;
  if (size == 0) throw InputError("the prompt is empty", "prompt");
  if (size + (replies ? 1 : 0) > limit) {
    throw InputError(
        fmt::format("This model's maximum context length is {} tokens. The prompt has {} tokens{}.",
                    limit, size, replies ? ", which leaves no room for a reply" : ""),
        "prompt");
  }
  if (size > options.max_prompt_length.value_or(limit)) {
    throw InputError(fmt::format("the prompt has {} tokens, and max_prompt_length is {}", size,
                                 *options.max_prompt_length),
                     "prompt");
  }
  check_token_ids(request.prompt, runtime_.vocabulary_size(), "prompt");
  check_pictures(request, runtime_.plan().tower.outputs);
  request.params.validate(runtime_.vocabulary_size(), options.max_logprobs);
  check_a_token_is_left(request.params, runtime_.language(), runtime_.vocabulary_size());
}

void Engine::check_room(size_t requests) const { check_room(load(), requests); }

void Engine::check_room(const Load& load, size_t requests) const {
  const size_t most_requests = runtime_.options().max_num_queued_reqs.value_or(SIZE_MAX);
  const size_t most_tokens = runtime_.options().max_num_queued_tokens.value_or(SIZE_MAX);
  if (requests > 1 && requests > most_requests) {
    reject("the request has {} sequences, and --max-num-queued-reqs is {}", requests,
           most_requests);
  }
  if (load.running + load.waiting + requests > most_requests) {
    throw Overloaded(
        fmt::format("the queue is full: {} requests are in flight, and "
                    "--max-num-queued-reqs is {}",
                    load.running + load.waiting, most_requests));
  }
  if (load.prompt_tokens >= most_tokens) {
    throw Overloaded(
        fmt::format("the queue is full: {} prompt tokens are waiting, and "
                    "--max-num-queued-tokens is {}",
                    load.prompt_tokens, most_tokens));
  }
}

void Engine::submit(Request request, Listener listener, const Cancellation& cancellation) {
  std::vector<std::pair<Request, Listener>> requests;
  requests.emplace_back(std::move(request), std::move(listener));
  submit_all(std::move(requests), cancellation);
}

void Engine::submit_all(std::vector<std::pair<Request, Listener>> requests,
                        const Cancellation& cancellation) {
  for (const auto& [request, listener] : requests) validate(request);
  std::vector<Job> jobs;
  for (auto& [request, listener] : requests) {
    const size_t prompt_size = request.prompt.size();
    const AdapterPtr adapter = request.adapter;
    std::vector<PlacedPicture> pictures = std::move(request.pictures);
    jobs.push_back({make_work(std::move(request)), std::move(listener), cancellation, prompt_size,
                    adapter, std::move(pictures)});
  }

  const std::lock_guard lock(mutex_);
  check_room(load_, jobs.size());
  for (Job& job : jobs) {
    ++load_.waiting;
    load_.prompt_tokens += job.unread_prompt;
    arrivals_.push_back(std::move(job));
  }
  wake_.notify_one();
}

std::unique_ptr<Work> Engine::make_work(Request request) {
  const int64_t priority = runtime_.options().schedule_by_priority ? request.priority : 0;
  const AdapterId adapter = request.adapter ? request.adapter->id : kBaseModel;
  const Digest scope = Hasher()
                           .add(request.cache_salt)
                           .add(request.adapter ? request.adapter->digest : Digest{})
                           .finish();
  std::unique_ptr<Work> work;
  if (const std::optional<models::Pooling>& pooling = runtime_.source().pooling) {
    work = std::make_unique<Embedding>(std::move(request.prompt), pooling->over);
  } else {
    SamplingParams& params = request.params;
    const size_t room = runtime_.plan().max_model_len - request.prompt.size();
    params.max_tokens =
        std::min({params.max_tokens.value_or(room), room, runtime_.language().longest_reply()});
    if (!params.seed)
      params.seed = static_cast<int64_t>(RandomStream(base_seed_).bits(submitted_++));
    work = std::make_unique<Generation>(std::move(request), runtime_.language(),
                                        runtime_.options().logprobs_mode);
  }
  work->sequence().priority = priority;
  work->sequence().scope = scope;
  work->sequence().adapter = adapter;
  return work;
}

void Engine::reset_prefix_cache() {
  const std::lock_guard lock(mutex_);
  resetting_ = true;
}

void Engine::serve() {
  ::pthread_setname_np(::pthread_self(), "isoline-engine");  // For profilers.
  const auto fail_all = [&](const std::string& message) {
    while (!jobs_.empty()) end_with_error(jobs_.begin()->first, message);
  };
  while (take_arrivals()) {
    drop_cancelled();
    try {
      if (!jobs_.empty()) run_step();
    } catch (const std::exception& error) {
      log::error("a step failed: {}", error.what());
      fail_all(error.what());
    }
    // Else an adapter that is unloaded could stay in memory until the next request.
    if (jobs_.empty() && !weights_.empty()) weights_ = adapters_.want({});
    deliver();
  }
  fail_all("the engine is shutting down");
  deliver();
}

// Waits for work. Returns false when the engine is to stop.
bool Engine::take_arrivals() {
  std::unique_lock lock(mutex_);
  const auto has_news = [&] { return stopping_ || nudged_ || !arrivals_.empty(); };
  if (jobs_.empty()) {
    wake_.wait(lock, has_news);
  } else if (stalled_) {
    wake_.wait_for(lock, kCancellationDelay, has_news);
  }
  nudged_ = false;
  if (std::exchange(resetting_, false)) {
    scheduler_.forget_prefixes();
    if (pictures_) pictures_->encoder().forget_results();
  }
  for (Job& job : arrivals_) {
    Sequence& sequence = job.work->sequence();
    if (pictures_) pictures_->add(sequence, job.pictures);
    scheduler_.add(sequence);
    jobs_.emplace(&sequence, std::move(job));
  }
  arrivals_.clear();
  return !stopping_;
}

void Engine::drop_cancelled() {
  for (auto job = jobs_.begin(); job != jobs_.end();) {
    Job& candidate = job++->second;
    if (candidate.cancellation.cancelled()) retire(candidate);
  }
}

void Engine::keep_ready(std::vector<AdapterId>& adapters) {
  std::map<AdapterId, AdapterPtr> in_use;
  for (const auto& [sequence, job] : jobs_) in_use[sequence->adapter] = job.adapter;
  std::vector<AdapterPtr> wanted;
  for (const AdapterId id : adapters) wanted.push_back(in_use[id]);
  weights_ = adapters_.want(wanted);
  std::erase_if(adapters, [&](AdapterId id) { return !weights_[id].weights; });
}

void Engine::fail_for_adapters() {
  for (const auto& [id, state] : weights_) {
    for (auto job = jobs_.begin(); state.failure && job != jobs_.end();) {
      Sequence* sequence = job++->first;
      if (sequence->adapter != id) continue;
      end_with_error(sequence, *state.failure);
      stalled_ = false;
    }
  }
}

void Engine::fail_for_pictures() {
  if (!pictures_) return;
  for (const auto& [sequence, message] : pictures_->failures()) {
    // One that is in the step has its failed picture still ahead, and fails after the step.
    if (std::ranges::count(slices_, sequence, &Slice::sequence) == 0)
      end_with_error(sequence, message);
  }
}

void Engine::plan_step() {
  if (pictures_) pictures_->release_unneeded();
  const std::span<const Slice> plan = scheduler_.plan();
  slices_.assign(plan.begin(), plan.end());
  std::ranges::sort(slices_, {}, [](const Slice& slice) {
    return std::pair(slice.sequence->adapter, slice.sequence->turn());
  });
  step_.clear();
  outputs_.clear();
  const Clock::time_point now = Clock::now();
  for (const Slice& slice : slices_) {
    const Sequence& sequence = *slice.sequence;
    if (auto& started = jobs_.at(slice.sequence).started; !started) started = now;
    const size_t end = slice.end_of_tokens();
    const auto drafts = std::span(sequence.drafts).first(slice.drafts);
    for (size_t position = end + slice.drafts - slice.outputs, row = step_.outputs.size();
         position < end; ++position) {
      outputs_.push_back({slice.sequence, position, row++});
    }
    if (slice.drafts > 0) outputs_.back().drafts = drafts;

    std::vector<TokenId> tokens(&sequence.tokens[slice.first_position],
                                sequence.tokens.data() + end);
    tokens.insert(tokens.end(), drafts.begin(), drafts.end());
    backends::Chunk& chunk = step_.add(tokens, slice.first_position, sequence.blocks, slice.outputs,
                                       sequence.adapter != kBaseModel
                                           ? weights_.at(sequence.adapter).weights->language.get()
                                           : nullptr);
    chunk.state = sequence.state;
    chunk.snapshots = sequence.snapshots;
  }
  step_.copies.assign(scheduler_.copies().begin(), scheduler_.copies().end());
  if (pictures_) pictures_->fill(step_, slices_);
}

void Engine::run_step() {
  plan_step();
  stalled_ = slices_.empty();
  fail_for_adapters();
  fail_for_pictures();
  report_preemptions();
  if (slices_.empty() && step_.copies.empty()) return;
  deliver();  // A long step should show in the load.

  const std::unique_lock turn = runtime_.take_backend();
  const Stopwatch stopwatch;
  // The step may hold nothing but the copies for a sequence that waits for a picture.
  const MatrixView rows = runtime_.backend().run(step_, {});
  scheduler_.commit();
  read_rows(rows);
  scheduler_.settle_drafts();
  if (speculator_) speculate(stopwatch.seconds());
  for (const Slice& slice : slices_) {
    if (Job& job = jobs_.at(slice.sequence); job.ended) retire(job);
  }
}

// The row of a draft is read only once the row before it has chosen that token, so each token is
// chosen just as it would be in a step of its own.
void Engine::read_rows(const MatrixView& rows) {
  while (!outputs_.empty()) {
    runtime_.pool().for_each(outputs_.size(), [&](size_t index, size_t thread) {
      Output& output = outputs_[index];
      if (samplers_[thread].accepts(rows.row(output.row))) {
        const Work& work = *jobs_.at(output.sequence).work;
        output.reading = work.read(output.position, rows.row(output.row), samplers_[thread]);
      } else {
        output.reading.failure = {
            Finish::Reason::kError,
            fmt::format("the model's logits at position {} are not finite", output.position)};
      }
    });
    for (auto& [sequence, position, row, drafts, reading] : std::exchange(outputs_, {})) {
      const Job& job = jobs_.at(sequence);
      if (job.ended) continue;  // It failed at an earlier position of this step.
      std::optional<Update> update = reading.failure ? Update{.finish = std::move(reading.failure)}
                                                     : job.work->advance(std::move(reading));
      if (!update) continue;
      if (!update->finish && !drafts.empty() && update->token == drafts.front()) {
        outputs_.push_back({sequence, position + 1, row + 1, drafts.subspan(1)});
      }
      post(sequence, *std::move(update));
    }
  }
}

void Engine::speculate(double seconds) {
  std::vector<Ask> asks;
  size_t row = 0;
  for (const Slice& slice : slices_) {
    const Job& job = jobs_.at(slice.sequence);
    const bool goes_on = !job.ended && slice.outputs > 0;
    asks.push_back({job.work.get(), slice, row, goes_on ? job.work->room_for_drafts() : 0});
    row += slice.length;
  }
  speculator_->follow(step_, seconds, asks);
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
  prompt_tokens_read_ += std::exchange(job.unread_prompt, 0);
  update.cached_tokens = sequence->reused.value_or(0);
  update.made = Clock::now();
  update.started = job.started.value_or(update.made);
  job.ended = update.finish.has_value();
  outbox_.emplace_back(job.listener, std::move(update));
}

void Engine::end_with_error(Sequence* sequence, std::string message) {
  Job& job = jobs_.at(sequence);
  if (!job.ended) post(sequence, {.finish = Finish{Finish::Reason::kError, std::move(message)}});
  retire(job);
}

void Engine::retire(Job& job) {
  prompt_tokens_read_ += job.unread_prompt;
  Sequence& sequence = job.work->sequence();
  scheduler_.remove(sequence);
  if (pictures_) pictures_->remove(sequence);
  if (speculator_) speculator_->forget(sequence);
  jobs_.erase(&sequence);
}

void Engine::deliver() {
  Load now{.running = scheduler_.running(),
           .blocks_held = runtime_.plan().capacity.blocks - scheduler_.free_blocks(),
           .preemptions = scheduler_.preemptions(),
           .pictures_encoded = pictures_ ? pictures_->encoder().pictures_encoded() : 0};
  if (speculator_) now.drafts = speculator_->counts();
  if (!weights_.empty()) {
    for (const auto& [sequence, job] : jobs_) {
      if (job.adapter)
        (sequence->blocks.empty() ? now.waiting_adapters : now.running_adapters)
            .insert(job.adapter->source.name);
    }
  }
  {
    const std::lock_guard lock(mutex_);
    now.waiting = scheduler_.waiting() + arrivals_.size();
    now.prompt_tokens = load_.prompt_tokens - std::exchange(prompt_tokens_read_, 0);
    load_ = std::move(now);
  }
  for (auto& [listener, update] : outbox_) listener(std::move(update));
  outbox_.clear();
}

}  // namespace isoline::engine
