#include "engine/runtime.h"

#include <fmt/format.h>

#include <cmath>
#include <set>

#include "backends/cpu/packed_weights.h"
#include "base/log.h"
#include "base/memory.h"
#include "base/stopwatch.h"
#include "base/strings.h"
#include "base/version.h"
#include "checkpoint/packing.h"
#include "engine/compiled_inputs.h"
#include "engine/groundwork.h"
#include "engine/identity.h"
#include "graph/bind_adapter.h"
#include "verify/adapter_check.h"
#include "verify/probe.h"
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

void log_mapping(const ModelSource& source, bool is_sharded) {
  size_t repacked = 0;
  bool in_place = false;
  const std::vector<graph::Weight> matrices = all_matrices(source);
  for (const graph::Weight& matrix : matrices) {
    const checkpoint::Packing* packing = matrix.packing();
    const DType dtype = rounding_of(source).value_or(matrix.dtype());
    if (packing == nullptr || *packing->layout != backends::cpu::layout_of(matrix, dtype)) {
      ++repacked;
    } else {
      in_place = packing->in_place;
    }
  }
  if (repacked > 0) {
    log::info(
        "repacking {} of {} matrices, whose layout does not suit these kernels or flags; compiling "
        "the folder again would spare that",
        repacked, matrices.size());
  }
  if (repacked == matrices.size()) return;
  log::info("compiled by isoline {}; its weights are {}{}", source.compiled->release,
            in_place ? "mapped" : "copied",
            in_place && is_sharded ? ", but for shares that are not whole panels" : "");
}

void log_speculation(const Options& options) {
  using enum SpeculationOptions::Method;
  const SpeculationOptions& speculation = options.speculation;
  if (speculation.method == kNone || (speculation.method == kNgram && !speculation.drafts)) return;
  if (!options.speculates_by(speculation.method)) {
    log::info("speculation has no effect: an accelerator's replies would change with it");
    return;
  }
  const std::string own = speculation.method == kMtp ? "mtp" : "ngram";
  log::info("speculation: up to {} drafts from {}", speculation.most_drafts(),
            speculation.method == kDraftModel ? speculation.model : own);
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
      ranks_.load(graph, ranks_.portion().layout, planned_spec(source_, options_, plan_), pool_);
  plan_.capacity = backend_->adjust(plan_.capacity);
  if (source_.model.tower)
    vision_ = std::make_unique<Vision>(source_, options_, plan_.tower, ranks_);
  if (const std::optional<DraftSource>& draft = source_.draft) {
    draft_ = backends::cpu::make_backend(draft->graph, cpu_options(*draft, plan_.capacity), pool_);
  }

  log::info("model: {} ({}, {}{}), loaded in {:.2f} s", options_.model, source_.model.family,
            name_of(reference ? DType::kF32 : source_.dtype),
            is_dummy(source_, options_) ? ", dummy weights" : "", stopwatch.seconds());
  if (source_.compiled && options_.device == Device::kCpu)
    log_mapping(source_, ranks_.portion().layout.tensor > 1);
  log_quantization(graph, backend_->rounding());
  if (!source_.set_aside.empty()) {
    const auto& [name, reason] = *source_.set_aside.begin();
    log::info("tensors set aside: {}, such as {} ({})", source_.set_aside.size(), name, reason);
  }
  log::info("device: {}", device());
  if (accelerator() != nullptr) {
    const auto [compiled, cached] = accelerator()->counts();
    log::info("programs: {} compiled and {} found, for plug-in {}", compiled, cached,
              accelerator()->identity());
  }
  log::info("memory: {} of weights; the cache may grow to {} ({} tokens); longest sequence {}",
            format_bytes(plan_.footprint.weights),
            format_bytes(plan_.capacity.blocks * plan_.footprint.per_block),
            plan_.capacity.blocks * backends::kBlockTokens, plan_.max_model_len);
  if (vision_) log::info("vision: a picture may have up to {} tokens", vision_->max_tokens());
  if (plan_.capacity.state_blocks > 0) {
    log::info("recurrent state: {} of that cache for each sequence, and for each snapshot",
              format_bytes(plan_.capacity.state_blocks * plan_.footprint.per_block));
  }
  log_speculation(options_);
  if (options_.self_check != verify::Depth::kOff && !repeats_saved_results()) check_self();
  warn_if_near_chance();
}

std::string Runtime::device() const {
  return fmt::format("{}, {} threads", backend_->describe(), pool_.size());
}

Digest Runtime::fingerprint() {
  const backends::Rounding rounding = backend_->rounding();
  Hasher hasher;
  hasher.add(version()).add(meaning_of_config(source_));
  if (accelerator() != nullptr) hasher.add(accelerator()->identity());
  hasher.add(fmt::format("{} {} {} {} {} {}", options_.device == Device::kReference,
                         name_of(rounding.operands), name_of(rounding.cache), rounding.digits,
                         options_.stored_cache_scales, source_.pooling.has_value()));
  for (const graph::Weight& matrix : graph::matrices_of(source_.model.graph)) {
    const bool is_rounded = rounding.weights && !matrix.quantization();
    hasher.add(is_rounded ? std::string(name_of(*rounding.weights)) : matrix.format());
  }
  const artifact::Origin origin = source_.compiled ? source_.compiled->origin : artifact::Origin{};
  hasher.add(source_.quantized_at_load ? quantization_asked(options_) : origin.quantization);
  // Another release may have quantized otherwise, and rounded weights are not the checkpoint's.
  if (!origin.quantization.empty() && source_.compiled->release != version()) {
    hasher.add(source_.compiled->release);
  }
  if (origin.rounded && (source_.quantized_at_load || !rounding.weights)) hasher.add("rounded");
  if (const std::optional<media::Processor>& processor = source_.processor) {
    hasher.add(fmt::format("{} {}", options_.media.processor_kwargs, options_.media.io_kwargs));
    for (const media::Processor::Settings& each : {processor->image, processor->video}) {
      hasher.add(fmt::format("{} {} {} {}", each.min_pixels, each.max_pixels,
                             fmt::join(each.mean, " "), fmt::join(each.deviation, " ")));
    }
  }
  return hasher.add(identify_weights(source_, options_, pool_)).finish();
}

artifact::Results Runtime::results() {
  artifact::Results results{short_hex(fingerprint()), {}, perplexity_};
  results.logits = verify::probe(*backend_, plan_.capacity, vocabulary_size());
  return results;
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
  const std::optional<DType> rounding = backend_->rounding().weights;
  graph::Adapter adapter;
  if (!tensors.empty() || visual.empty() || !source_.model.tower) {
    adapter = graph::bind_adapter(source_.model.graph, files.config(), tensors, pool, rounding);
  }
  if (!visual.empty() && source_.model.tower) {
    adapter.changes.merge(
        graph::bind_adapter(source_.model.tower->graph, files.config(), visual, pool, rounding)
            .changes);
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
