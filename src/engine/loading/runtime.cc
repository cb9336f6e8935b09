#include "engine/loading/runtime.h"

#include <fmt/format.h>

#include <cmath>

#include "backends/sampling/host_runner.h"
#include "base/log.h"
#include "base/stopwatch.h"
#include "checkpoint/packing.h"
#include "engine/loading/identity.h"
#include "engine/loading/setup.h"
#include "engine/loading/startup_log.h"
#include "verify/probe.h"
#include "verify/self_check.h"

namespace isoline::engine {

Runtime::Runtime(Options options)
    : options_(std::move(options)),
      ranks_(options_),
      source_(open_if_it_fits(options_, ranks_.placement())),
      input_processor_(source_, options_),
      pool_(ranks_.threads()),
      plan_(plan_memory(source_, options_, ranks_)) {
  const Stopwatch stopwatch;
  const graph::Graph& graph = source_.model.graph;
  backend_ = ranks_.load(graph, ranks_.placement().layout,
                         planned_options(source_, options_, plan_), pool_);
  plan_.capacity = backend_->adjust(plan_.capacity);
  if (source_.model.tower)
    vision_ = std::make_unique<Vision>(source_, options_, plan_.tower, ranks_);
  if (const std::optional<DraftSource>& draft = source_.draft) {
    draft_ = ranks_.load(draft->graph, {}, draft_options(*draft, plan_.capacity), pool_);
    draft_runner_ = runner_for(*draft_, /*is_async=*/false);
  }
  runner_ = runner_for(*backend_, options_.overlaps_steps());
  runner_occupies_pool_ = options_.overlaps_steps() && backend_->runner() == nullptr;
  const bool maps_weights = options_.device_traits().uses_host_memory;
  for (const graph::Weight& matrix : all_matrices(source_)) {
    const checkpoint::Packing* packing = matrix.packing();
    if (maps_weights && packing != nullptr && packing->in_place)
      mapped_weights_.insert(packing->file);
  }

  log_startup(*this, stopwatch.seconds());
  if (options_.self_check != verify::Depth::kOff && !repeats_saved_results()) check_self();
  warn_if_near_chance();
}

backends::Runner* Runtime::runner_for(backends::Backend& backend, bool is_async) {
  if (backend.runner() != nullptr) return backend.runner();
  return host_runners_
      .emplace_back(std::make_unique<backends::HostRunner>(backend, pool_, is_async))
      .get();
}

std::string Runtime::device() const {
  return fmt::format("{}, {} threads", backend_->describe(), pool_.size());
}

std::optional<std::string> Runtime::failure() const {
  try {
    for (const auto& file : mapped_weights_) file->check_unchanged();
  } catch (const Error& error) {
    return error.what();
  }
  return ranks().failure();
}

Digest Runtime::fingerprint() {
  return fingerprint_of(source_, options_, backend_->rounding(), ranks_.device(), pool_);
}

artifact::Results Runtime::results() {
  artifact::Results results{short_hex(fingerprint()), {}, perplexity_};
  results.logits = verify::probe(*backend_, plan_.capacity, vocabulary_size());
  return results;
}

std::unique_lock<std::mutex> Runtime::take_backend() {
  // Whoever waits holds the turnstile, so the one that lets go cannot take the backend right back.
  ++waiting_for_backend_;
  const std::lock_guard next(turnstile_);
  std::unique_lock turn(backend_mutex_);
  --waiting_for_backend_;
  return turn;
}

Runtime::CheckPrompt Runtime::check_prompt() const {
  std::vector<TokenId> prompt;
  if (input_processor_.has_tokenizer())
    prompt = input_processor_.tokenizer().encode(verify::kSentence, true);
  const bool is_text = prompt.size() > 1;
  // Any tokens will do for the arithmetic.
  if (!is_text) prompt.assign(verify::kSentence.begin(), verify::kSentence.begin() + 16);
  for (TokenId& token : prompt) token %= static_cast<TokenId>(vocabulary_size());
  return {prompt, is_text};
}

void Runtime::check_self() {
  const Stopwatch stopwatch;
  const auto [prompt, is_text] = check_prompt();
  verify::SelfCheckReport report =
      verify::self_check(*backend_, plan_.capacity, prompt, options_.self_check, pool_);
  if (vision_) report.values_compared += vision_->check(options_.self_check);
  const bool predicts = !source_.pooling;
  pass(fmt::format("{} passed in {:.2f} s; {} values agree with the reference{}",
                   options_.self_check == verify::Depth::kFull ? "full" : "quick",
                   stopwatch.seconds(), report.values_compared,
                   predicts ? fmt::format("; perplexity {:.1f}", report.perplexity) : ""));
  // Rounded, since the C library's last bits would otherwise reach a compiled model.
  if (predicts && is_text) perplexity_ = std::round(std::min(report.perplexity, 1e12));
}

bool Runtime::repeats_saved_results() {
  if (!source_.compiled || options_.self_check != verify::Depth::kQuick) return false;
  const std::optional<artifact::Results>& saved = source_.compiled->results;
  if (!saved || saved->fingerprint != short_hex(fingerprint())) return false;
  const Stopwatch stopwatch;
  if (verify::probe(*backend_, plan_.capacity, vocabulary_size()) != saved->logits) {
    log::warning("the logits are not those saved with the compiled model; checking each op");
    return false;
  }
  backend_->check_kernel_variants();
  if (vision_) vision_->check(options_.self_check);
  perplexity_ = saved->perplexity;
  pass(fmt::format("quick passed in {:.2f} s; the logits have the bits saved when compiling",
                   stopwatch.seconds()));
  return true;
}

void Runtime::pass(std::string summary) {
  log::info("self-check: {}", summary);
  verdict_.summary = std::move(summary);
}

void Runtime::warn_if_near_chance() {
  verdict_.near_chance = verify::is_near_chance(perplexity_, vocabulary_size());
  if (verdict_.near_chance) {
    log::warning(
        "THIS CHECKPOINT DOES NOT PREDICT ORDINARY TEXT: its perplexity on a plain English "
        "sentence is {:.0f}, where guessing gives {}. Expect gibberish. Its weights are random or "
        "damaged, or do not belong with its config or tokenizer.",
        perplexity_, vocabulary_size());
  }
}

}  // namespace isoline::engine
