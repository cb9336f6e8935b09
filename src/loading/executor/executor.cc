#include "loading/executor/executor.h"

#include <fmt/format.h>
#include <malloc.h>

#include <cmath>

#include "backends/sampling/host_runner.h"
#include "base/log.h"
#include "base/stopwatch.h"
#include "checkpoint/packing.h"
#include "loading/executor/setup.h"
#include "loading/executor/startup_log.h"
#include "loading/model/identity.h"
#include "verify/probe.h"
#include "verify/self_check.h"

namespace isoline::loading {

Executor::Executor(Options options, std::shared_ptr<const LoadedModel> model,
                   const Replica& replica)
    : options_(std::move(options)),
      ranks_(options_, replica),
      model_(model ? std::move(model)
                   : std::make_shared<const LoadedModel>(
                         open_if_it_fits(options_, ranks_.placement()), options_)),
      pool_(ranks_.threads()),
      plan_(replica.plan ? *replica.plan : plan_memory(source(), options_, ranks_)) {
  const Stopwatch stopwatch;
  const graph::Graph& graph = source().model.graph;
  backend_ = ranks_.load(graph, ranks_.placement().layout,
                         planned_options(source(), options_, plan_), pool_);
  plan_.capacity = backend_->adjust(plan_.capacity);
  if (source().model.encoder)
    encoder_ = std::make_unique<EncoderRunner>(source(), options_, plan_.encoder, ranks_);
  if (const std::optional<DraftSource>& draft = source().draft) {
    draft_ = ranks_.load(draft->graph, {}, draft_options(*draft, plan_.capacity), pool_);
    draft_runner_ = runner_for(*draft_, pool_, /*is_async=*/false);
  }
  const bool is_on_host = options_.device_traits().uses_host_memory;
  // The ranks' threads fill the cores, and any others would spin against them.
  if (is_on_host && backend_->own_pool() != nullptr) step_pool_ = backend_->own_pool();
  runner_ = runner_for(*backend_, *step_pool_, options_.overlaps_steps());
  runner_occupies_pool_ = options_.overlaps_steps() && backend_->runner() == nullptr;
  for (const graph::Weight& matrix : all_matrices(source())) {
    const checkpoint::Packing* packing = matrix.packing();
    if (is_on_host && packing != nullptr && packing->in_place)
      mapped_weights_.insert(packing->file);
  }

  if (replica.index == 0) log_startup(*this, stopwatch.seconds());
  if (options_.self_check != verify::Depth::kOff && !repeats_saved_results()) check_self();
  if (replica.index == 0) warn_if_near_chance();
  ::malloc_trim(0);  // Of what loading and the self-check took.
}

backends::Runner* Executor::runner_for(backends::Backend& backend, ThreadPool& pool,
                                       bool is_async) {
  if (backend.runner() != nullptr) return backend.runner();
  return host_runners_.emplace_back(std::make_unique<backends::HostRunner>(backend, pool, is_async))
      .get();
}

std::string Executor::device() const {
  return fmt::format("{}, {} threads", backend_->describe(), pool_.size());
}

std::optional<std::string> Executor::failure() const {
  try {
    for (const auto& file : mapped_weights_) file->check_unchanged();
  } catch (const Error& error) {
    return error.what();
  }
  return ranks().failure();
}

Digest Executor::fingerprint() {
  return fingerprint_of(source(), options_, backend_->rounding(), ranks_.device(), pool_);
}

artifact::Results Executor::results() {
  artifact::Results results{short_hex(fingerprint()), {}, perplexity_};
  results.logits = verify::probe(*backend_, plan_.capacity, vocabulary_size());
  return results;
}

std::unique_lock<std::mutex> Executor::take_backend() {
  // Whoever waits holds the turnstile, so the one that lets go cannot take the backend right back.
  ++waiting_for_backend_;
  const std::lock_guard next(turnstile_);
  std::unique_lock turn(backend_mutex_);
  --waiting_for_backend_;
  return turn;
}

Executor::CheckPrompt Executor::check_prompt() const {
  std::vector<TokenId> prompt;
  if (input_processor().has_tokenizer())
    prompt = input_processor().tokenizer().encode(verify::kSentence, true);
  const bool is_text = prompt.size() > 1;
  // Any tokens will do for the arithmetic.
  if (!is_text) prompt.assign(verify::kSentence.begin(), verify::kSentence.begin() + 16);
  for (TokenId& token : prompt) token %= static_cast<TokenId>(vocabulary_size());
  return {prompt, is_text};
}

void Executor::check_self() {
  const Stopwatch stopwatch;
  const auto [prompt, is_text] = check_prompt();
  verify::SelfCheckReport report =
      verify::self_check(*backend_, plan_.capacity, prompt, options_.self_check, pool_);
  if (encoder_) report.values_compared += encoder_->check(options_.self_check);
  const bool predicts = !source().pooling;
  pass(fmt::format("{} passed in {:.2f} s; {} values agree with the reference{}",
                   options_.self_check == verify::Depth::kFull ? "full" : "quick",
                   stopwatch.seconds(), report.values_compared,
                   predicts ? fmt::format("; perplexity {:.1f}", report.perplexity) : ""));
  // Rounded, since the C library's last bits would otherwise reach a compiled model.
  if (predicts && is_text) perplexity_ = std::round(std::min(report.perplexity, 1e12));
}

bool Executor::repeats_saved_results() {
  if (!source().compiled || options_.self_check != verify::Depth::kQuick) return false;
  const std::optional<artifact::Results>& saved = source().compiled->results;
  if (!saved || saved->fingerprint != short_hex(fingerprint())) return false;
  const Stopwatch stopwatch;
  if (verify::probe(*backend_, plan_.capacity, vocabulary_size()) != saved->logits) {
    log::warning("the logits are not those saved with the compiled model; checking each op");
    return false;
  }
  backend_->check_kernel_variants();
  if (encoder_) encoder_->check(options_.self_check);
  perplexity_ = saved->perplexity;
  pass(fmt::format("quick passed in {:.2f} s; the logits have the bits saved when compiling",
                   stopwatch.seconds()));
  return true;
}

void Executor::pass(std::string summary) {
  log::info("self-check: {}", summary);
  verdict_.summary = std::move(summary);
}

void Executor::warn_if_near_chance() {
  verdict_.near_chance = verify::is_near_chance(perplexity_, vocabulary_size());
  if (verdict_.near_chance) {
    log::warning(
        "THIS CHECKPOINT DOES NOT PREDICT ORDINARY TEXT: its perplexity on a plain English "
        "sentence is {:.0f}, where guessing gives {}. Expect gibberish. Its weights are random or "
        "damaged, or do not belong with its config or tokenizer.",
        perplexity_, vocabulary_size());
  }
}

}  // namespace isoline::loading
