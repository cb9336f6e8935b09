#include "engine/runtime.h"

#include <fmt/format.h>

#include <set>

#include "base/log.h"
#include "base/memory.h"
#include "base/stopwatch.h"
#include "base/strings.h"
#include "base/version.h"
#include "checkpoint/content_digest.h"
#include "engine/groundwork.h"
#include "engine/identity.h"
#include "graph/bind_adapter.h"
#include "verify/adapter_check.h"
#include "verify/self_check.h"

namespace isoline::engine {

namespace {

void log_quantization(const graph::Graph& graph, const backends::Rounding& rounding) {
  std::set<std::string> parts;
  for (const graph::Weight& matrix : graph::matrices_of(graph)) {
    if (!matrix.quantization()) continue;
    const bool rounds = rounding.digits > 0 && backends::takes_runs(matrix.quantization()->code);
    parts.insert(matrix.format() +
                 (rounds ? fmt::format(", with {}-bit activations", 8 * rounding.digits) : ""));
  }
  if (!parts.empty()) log::info("quantized weights: {}", fmt::join(parts, "; "));
  if (is_float8(rounding.cache) && !graph.caches.empty()) {
    log::info("quantized cache: {}, with {}", name_of(rounding.cache),
              graph.caches[0].scales.keys.empty() ? "scales of 1" : "the checkpoint's scales");
  }
}

checkpoint::HeldTensors extract_visual(checkpoint::HeldTensors& tensors) {
  checkpoint::HeldTensors visual;
  for (auto next = tensors.begin(); next != tensors.end();) {
    const auto tensor = next++;
    if (has_dotted_part(tensor->first, "visual")) visual.insert(tensors.extract(tensor));
  }
  return visual;
}

}  // namespace

Runtime::Runtime(Options options)
    : options_(std::move(options)),
      ranks_(options_),
      source_(open_if_it_fits(options_, ranks_.portion())),
      language_(source_, options_),
      pool_(ranks_.threads()),
      plan_(plan_memory(source_, options_, ranks_)) {
  const Stopwatch stopwatch;
  const graph::Graph& graph = source_.model.graph;
  const bool reference = options_.device == Device::kReference;
  backend_ =
      ranks_.load(graph, ranks_.portion().layout, planned_options(source_, options_, plan_), pool_);
  if (source_.model.tower)
    vision_ = std::make_unique<Vision>(source_, options_, plan_.tower, ranks_);

  log::info("model: {} ({}, {}{}), loaded in {:.2f} s", options_.model, source_.model.family,
            name_of(reference ? DType::kF32 : source_.dtype),
            options_.dummy_weights ? ", dummy weights" : "", stopwatch.seconds());
  log_quantization(graph, backend_->rounding());
  if (!source_.set_aside.empty()) {
    const auto& [name, reason] = *source_.set_aside.begin();
    log::info("tensors set aside: {}, such as {} ({})", source_.set_aside.size(), name, reason);
  }
  log::info("device: {}, {} threads", backend_->describe(), pool_.size());
  log::info("memory: {} of weights; the cache may grow to {} ({} tokens); longest sequence {}",
            format_bytes(plan_.footprint.weights),
            format_bytes(plan_.capacity.blocks * plan_.footprint.per_block),
            plan_.capacity.blocks * backends::kBlockTokens, plan_.max_model_len);
  if (vision_) log::info("vision: a picture may have up to {} tokens", vision_->max_tokens());
  if (plan_.capacity.state_blocks > 0) {
    log::info("recurrent state: {} of that cache for each sequence, and for each snapshot",
              format_bytes(plan_.capacity.state_blocks * plan_.footprint.per_block));
  }
  if (options_.self_check != verify::Depth::kOff) check_self();
}

Digest Runtime::fingerprint() {
  const backends::Rounding rounding = backend_->rounding();
  Hasher hasher;
  hasher.add(version()).add(meaning_of_config(source_));
  hasher.add(fmt::format("{} {} {} {} {} {}", options_.device == Device::kReference,
                         name_of(rounding.operands), name_of(rounding.cache), rounding.digits,
                         options_.stored_cache_scales, source_.pooling.has_value()));
  for (const graph::Weight& matrix : graph::matrices_of(source_.model.graph))
    hasher.add(matrix.format());
  if (const std::optional<media::Processor>& processor = source_.processor) {
    hasher.add(fmt::format("{} {}", options_.media.processor_kwargs, options_.media.io_kwargs));
    for (const media::Processor::Settings& each : {processor->image, processor->video}) {
      hasher.add(fmt::format("{} {} {} {}", each.min_pixels, each.max_pixels,
                             fmt::join(each.mean, " "), fmt::join(each.deviation, " ")));
    }
  }
  if (!options_.dummy_weights) {
    hasher.add(
        checkpoint::content_digest(checkpoint::read_checkpoint_tensors(source_.folder), pool_));
  }
  return hasher.finish();
}

std::unique_lock<std::mutex> Runtime::take_backend() {
  // Whoever waits holds the turnstile, so the one that lets go cannot take the backend right back.
  const std::lock_guard next(turnstile_);
  return std::unique_lock(backend_mutex_);
}

checkpoint::AdapterFiles Runtime::open_adapter(const AdapterSource& source) const {
  return checkpoint::AdapterFiles(
      checkpoint::locate(source.path, {.cache = options_.download_dir, .adapter = true}).path);
}

std::pair<graph::Adapter, Digest> Runtime::read_adapter(
    const AdapterSource& source, const checkpoint::AdapterFiles& files) const {
  auto [tensors, digest] = files.read();
  ThreadPool pool(files.config().use_dora ? pool_.size() : 1);
  // With the tower left out on purpose, its part of the adapter can change no answer.
  checkpoint::HeldTensors visual;
  if (source_.model.tower || !options_.media.wants_tower()) visual = extract_visual(tensors);
  graph::Adapter adapter;
  if (!tensors.empty() || visual.empty() || !source_.model.tower) {
    adapter = graph::bind_adapter(source_.model.graph, files.config(), tensors, pool);
  }
  if (!visual.empty() && source_.model.tower) {
    adapter.changes.merge(
        graph::bind_adapter(source_.model.tower->graph, files.config(), visual, pool).changes);
  }
  if (adapter.rank() > options_.lora.max_rank && !source.any_rank) {
    fail("its rank is {}, and --max-lora-rank is {}", adapter.rank(), options_.lora.max_rank);
  }
  return {std::move(adapter), digest};
}

AdapterWeights Runtime::load_adapter(const graph::Adapter& adapter, bool check) {
  if (!options_.lora.enabled) fail("adapters need --enable-lora");
  check = check && options_.self_check != verify::Depth::kOff;
  AdapterWeights weights{load_language(adapter, check)};
  const auto is_changed = [&](const graph::Node& node) { return adapter.affects(node); };
  if (vision_ && std::ranges::any_of(vision_->tower().graph.nodes, is_changed)) {
    weights.tower = vision_->backend().load(adapter);
    if (check) vision_->check(options_.self_check, &adapter, weights.tower.get());
  }
  return weights;
}

std::shared_ptr<const backends::LoadedAdapter> Runtime::load_language(const graph::Adapter& adapter,
                                                                      bool check) {
  auto loaded = backend_->load(adapter);
  if (!check) return loaded;
  std::unique_lock turn = take_backend();
  const verify::AdapterCheck record(*backend_, plan_.capacity,
                                    static_cast<backends::BlockId>(plan_.capacity.blocks), adapter,
                                    *loaded, check_prompt().first);
  turn.unlock();
  ThreadPool alone(1);
  record.hold_to_reference(options_.self_check, alone);
  return loaded;
}

// And whether it is a real text.
std::pair<std::vector<TokenId>, bool> Runtime::check_prompt() const {
  std::vector<TokenId> prompt;
  if (language_.has_tokenizer()) prompt = language_.tokenizer().encode(verify::kSentence, true);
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
  log::info("self-check: {} passed in {:.2f} s; {} values agree with the reference{}",
            options_.self_check == verify::Depth::kFull ? "full" : "quick", stopwatch.seconds(),
            report.values_compared,
            predicts ? fmt::format("; perplexity {:.1f}", report.perplexity) : "");
  if (predicts && is_text && verify::is_near_chance(report.perplexity, vocabulary_size())) {
    log::warning(
        "THIS CHECKPOINT DOES NOT PREDICT ORDINARY TEXT: its perplexity on a plain English "
        "sentence is {:.0f}, where guessing gives {}. Expect gibberish. Its weights are random or "
        "damaged, or do not belong with its config or tokenizer.",
        report.perplexity, vocabulary_size());
  }
}

}  // namespace isoline::engine
