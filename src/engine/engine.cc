#include "engine/engine.h"

#include <algorithm>
#include <random>
#include <set>

#include "base/error.h"
#include "base/log.h"
#include "base/random.h"

namespace isoline::engine {
namespace {

Update failure(std::string message) {
  return {.finish = Finish{Finish::Reason::kError, std::move(message)}};
}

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

}  // namespace

Engine::Engine(Runtime& runtime)
    : runtime_(runtime),
      base_seed_(runtime.options().seed.value_or(std::random_device()())),
      scheduler_(runtime.plan().capacity, runtime.options().max_num_seqs),
      samplers_(runtime.pool().size(), Sampler(backends::cpu::select_kernels())),
      thread_([this] { serve(); }) {}

Engine::~Engine() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  wake_.notify_one();
  thread_.join();
}

void Engine::validate(const Request& request) const {
  const size_t limit = runtime_.plan().max_model_len;
  if (request.prompt.empty()) throw InputError("the prompt is empty", "prompt");
  if (request.prompt.size() >= limit) {
    throw InputError(
        fmt::format("This model's maximum context length is {} tokens. The prompt has {} "
                    "tokens, which leaves no room for a reply.",
                    limit, request.prompt.size()),
        "prompt");
  }
  check_token_ids(request.prompt, runtime_.vocabulary_size(), "prompt");
  request.params.validate(runtime_.vocabulary_size(), runtime_.options().max_logprobs);
  check_a_token_is_left(request.params, runtime_.language(), runtime_.vocabulary_size());
}

void Engine::submit(Request request, Listener listener, Cancellation cancellation) {
  validate(request);
  SamplingParams& params = request.params;
  const size_t room = runtime_.plan().max_model_len - request.prompt.size();
  params.max_tokens = std::min(params.max_tokens.value_or(room), room);
  if (!params.seed) params.seed = static_cast<int64_t>(RandomStream(base_seed_).bits(submitted_++));

  auto job = std::make_unique<Job>(Job{Generation(std::move(request), runtime_.language()),
                                       std::move(listener), std::move(cancellation)});
  const std::lock_guard lock(mutex_);
  arrivals_.push_back(std::move(job));
  wake_.notify_one();
}

void Engine::serve() {
  const auto fail_all = [&](const std::string& message) {
    while (!jobs_.empty()) deliver(jobs_.begin()->first, failure(message));
  };
  while (take_arrivals()) {
    drop_cancelled();
    try {
      if (!jobs_.empty()) run_step();
    } catch (const std::exception& error) {
      log::error("a step failed: {}", error.what());
      fail_all(error.what());
    }
  }
  fail_all("the engine is shutting down");
}

// Waits for work. Returns false when the engine is to stop.
bool Engine::take_arrivals() {
  std::unique_lock lock(mutex_);
  wake_.wait(lock, [&] { return stopping_ || !arrivals_.empty() || !jobs_.empty(); });
  for (std::unique_ptr<Job>& job : arrivals_) {
    Sequence& sequence = job->generation.sequence();
    scheduler_.add(sequence);
    jobs_.emplace(&sequence, std::move(job));
  }
  arrivals_.clear();
  return !stopping_;
}

void Engine::drop_cancelled() {
  std::erase_if(jobs_, [&](const auto& entry) {
    const bool cancelled = entry.second->cancellation.cancelled();
    if (cancelled) scheduler_.remove(*entry.first);
    return cancelled;
  });
}

void Engine::run_step() {
  step_.clear();
  outputs_.clear();
  for (const Slice& slice : scheduler_.plan()) {
    const Sequence& sequence = *slice.sequence;
    step_.add(std::span(sequence.tokens).subspan(slice.first_position, slice.length),
              slice.first_position, sequence.blocks, slice.outputs);
    const size_t end = slice.first_position + slice.length;
    for (size_t position = end - slice.outputs; position < end; ++position) {
      outputs_.push_back({slice.sequence, position});
    }
  }
  report_preemptions();

  const MatrixView logits = runtime_.backend().run(step_, {});
  runtime_.pool().for_each(outputs_.size(), [&](size_t row, size_t thread) {
    Output& output = outputs_[row];
    const Generation& generation = jobs_.at(output.sequence)->generation;
    output.reading = generation.read(output.position, logits.row(row), samplers_[thread]);
  });
  for (Output& output : outputs_) {
    const auto job = jobs_.find(output.sequence);
    if (job == jobs_.end()) continue;  // It failed at an earlier position of this step.
    std::optional<Update> update = job->second->generation.advance(std::move(output.reading));
    if (update) deliver(output.sequence, *std::move(update));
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

void Engine::deliver(Sequence* sequence, Update update) {
  const bool finished = update.finish.has_value();
  jobs_.at(sequence)->listener(std::move(update));
  if (finished) {
    scheduler_.remove(*sequence);
    jobs_.erase(sequence);
  }
}

}  // namespace isoline::engine
