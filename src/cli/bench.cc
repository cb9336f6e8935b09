#include <iostream>

#include "backends/interface/fixed_batch.h"
#include "backends/interface/patch_step.h"
#include "base/json.h"
#include "base/machine.h"
#include "base/memory.h"
#include "cli/command.h"
#include "cli/loaded_adapters.h"
#include "cli/signals.h"
#include "config/compiled_flags.h"
#include "config/engine_flags.h"
#include "config/values.h"
#include "loading/executor/follower.h"
#include "measure/throughput.h"

namespace isoline::cli {
namespace {

using measure::Throughput;
using measure::Workload;

constexpr size_t kMaxProbeBytes = size_t{2} << 30U;
constexpr std::array kPhases{"prefill", "decode", "tower"};

// The limit is the device's own, or else the host's, whichever kernels ISOLINE_ISA chose.
std::function<backends::Limits()> limits_of(backends::Backend& backend,
                                            measure::Arithmetic arithmetic, size_t bytes,
                                            loading::Executor& executor) {
  // The stages of a pipeline take turns.
  const loading::ShardPlacement& placement = executor.placement();
  const auto devices = static_cast<double>(std::min(
      placement.layout.tensor, placement.is_whole() ? placement.device_count() : SIZE_MAX));
  // A device is probed once: a GPU is slower for some milliseconds after each probe.
  if (const std::optional<backends::Limits> one = backend.measure_limits()) {
    return [all = backends::Limits{devices * one->bytes_per_second, devices * one->flops}] {
      return all;
    };
  }
  const bool is_native = !backend.rounding().arithmetic.empty();
  const auto probe = std::make_shared<measure::LimitProbe>(
      is_native ? *backends::cpu::native_kernels() : *backends::cpu::supported_kernels().back(),
      arithmetic, std::min({bytes, kMaxProbeBytes, available_memory() / 4}), executor.pool());
  return [probe] { return probe->measure(); };
}

void print_row(const Throughput& result) {
  const measure::Samples& rate = result.tokens_per_second;
  std::cout << fmt::format(
      "{:<36} {:>9.1f} {:>19} {:>9.1f} {:>6.0f}%  {}\n", result.workload.name(), rate.median(),
      fmt::format("{:.1f} to {:.1f}", rate.min(), rate.max()), result.limit.median(),
      100 * rate.median() / result.limit.median(), result.memory_bound ? "memory" : "arithmetic");
  if (result.distinct_experts) {
    std::cout << fmt::format("  distinct experts in a layer and step: {:.1f}\n",
                             *result.distinct_experts);
  }
  if (result.adapter_cost.size() > 0) {
    std::cout << fmt::format("  with adapters: {:+.1f}% time\n",
                             100 * result.adapter_cost.median());
  }
  double total = 0;
  for (const measure::OpTime& op : result.profile) total += op.seconds;
  for (const measure::OpTime& op : result.profile) {
    std::cout << fmt::format("  {:>10.2f} ms {:>5.1f}%  {} ({})\n", 1000 * op.seconds,
                             100 * op.seconds / total, op.name, op.ops);
  }
  std::cout.flush();
}

Json to_json(const Throughput& result) {
  const measure::Samples& rate = result.tokens_per_second;
  Json json = {
      {"phase", kPhases[static_cast<size_t>(result.workload.phase)]},
      {"sequences", result.workload.sequences},
      {"depth", result.workload.depth},
      {"tokens", result.workload.tokens},
      {"tokens_per_second", {{"median", rate.median()}, {"min", rate.min()}, {"max", rate.max()}}},
      {"flops_per_token", result.flops_per_token},
      {"bytes_per_token", result.bytes_per_token},
      {"limit", result.limit.median()},
      {"share_of_limit", rate.median() / result.limit.median()},
      {"bound_by", result.memory_bound ? "memory" : "arithmetic"}};
  if (result.distinct_experts) json["distinct_experts"] = *result.distinct_experts;
  if (result.adapter_cost.size() > 0) json["adapter_cost"] = result.adapter_cost.median();
  for (const measure::OpTime& op : result.profile) {
    json["profile"].push_back({{"name", op.name}, {"ops", op.ops}, {"seconds", op.seconds}});
  }
  return json;
}

class Bench final : public Command {
 public:
  std::string name() const override { return "bench"; }
  std::string summary() const override {
    return "Measure a model's speed beside this machine's limit";
  }

  Flags flags() override {
    const Flags own{
        {"--prompt-tokens", "N", "Tokens to prefill; 0 to skip that (default: 512)",
         [&](Text text) { prompt_tokens_ = config::parse_size(text, 0, config::kMaxLength); }},
        {"--decode-tokens", "N", "Steps to decode; 0 to skip that (default: 32)",
         [&](Text text) { decode_tokens_ = config::parse_size(text, 0, config::kMaxLength); }},
        {"--batch-sizes", "N...", "Sequences to decode at once (default: 1 4 16)",
         [&](Text text) {
           batch_sizes_.push_back(config::parse_size(text, 1, config::kMaxSequences));
         }},
        {"--batch-depth", "N", "Tokens that each of them starts with (default: 0)",
         [&](Text text) { batch_depth_ = config::parse_size(text, 0, config::kMaxLength); }},
        {"--depths", "N...",
         "Also measure one sequence this far in; 0 for none (default: 4096, if it fits)",
         [&](Text text) { depths_.push_back(config::parse_size(text, 0, config::kMaxLength)); }},
        {"--image-size", "N", "Also time the vision tower on a square of this many pixels a side",
         [&](Text text) { image_size_ = config::parse_size(text, 1, 4096); }},
        {"--repeats", "N", "Timed runs of each test (default: 5)",
         [&](Text text) { repeats_ = config::parse_size(text, 1, 10'000); }},
        {"--profile", "", "Give the time of each op", [&](Text) { profile_ = true; }},
        {"--json", "", "Print JSON", [&](Text) { json_ = true; }},
        config::refused_flag("--max-num-seqs", "N", "--batch-sizes sets it"),
    };
    Flags shared = config::engine_flags(options_);
    std::erase_if(shared, [](const Flag& flag) { return flag.names == "--max-num-seqs"; });
    return config::join({shared, own});
  }

  int run() override {
    config::require_model(options_);
    if (prompt_tokens_ == 0 && decode_tokens_ == 0 && !image_size_) {
      throw UsageError("there is nothing to measure with no tokens");
    }
    if (batch_sizes_.empty()) batch_sizes_ = {1, 4, 16};
    options_.max_num_seqs = std::ranges::max(batch_sizes_);
    config::prepare_model(options_, /*own_batch=*/true);
    if (loading::is_follower()) return follow_leader(options_);
    loading::Executor executor(options_);
    const std::vector<Workload> workloads = plan(executor.plan().max_model_len);
    for (const Workload& workload : workloads) {
      backends::FixedBatch::check_fits(executor.plan().capacity, workload.sequences,
                                       workload.depth + workload.tokens);
    }

    std::vector<std::string> names;
    for (const loading::AdapterSource& adapter : options_.lora.adapters)
      names.push_back(adapter.name);
    const LoadedAdapters adapters(executor, names);

    const graph::Graph& graph = executor.source().model.graph;
    const backends::Rounding rounding = executor.backend().rounding();
    const measure::Cost step(graph, rounding, {Workload::Phase::kDecode, 1, 0, 1});
    const measure::Arithmetic arithmetic(graph, rounding);
    const auto measure_limits =
        limits_of(executor.backend(), arithmetic, static_cast<size_t>(step.bytes), executor);
    const backends::Limits limits = measure_limits();
    Json report = {
        {"model", options_.model},
        {"dtype", name_of(executor.source().dtype)},
        {"device", executor.backend().describe()},
        {"threads", executor.pool().size()},
        {"repeats", repeats_},
        {"machine", {{"bytes_per_second", limits.bytes_per_second}, {"flops", limits.flops}}},
        {"results", Json::array()}};
    std::string subject = fmt::format("With {} threads this machine", executor.pool().size());
    std::string_view multiplied = arithmetic.name();
    if (const auto& memory = executor.placement().devices; memory && !memory->gpu.empty()) {
      report["machine"]["gpu"] = memory->gpu;
      report["machine"]["memory"] = memory->total;
      subject = fmt::format("The {}, with {},", memory->gpu, format_bytes(memory->total));
      multiplied = "bfloat16, with mma.sync";
    }
    if (!json_) {
      std::cout << fmt::format("{} reads {:.1f} GB/s and computes {:.0f} GFLOPS in {}.\n\n",
                               subject, limits.bytes_per_second / 1e9, limits.flops / 1e9,
                               multiplied)
                << fmt::format("{:<36}{:>10}{:>20}{:>10}{:>8}  {}\n", "test", "tokens/s",
                               fmt::format("over {} runs", repeats_), "limit", "share", "bound by");
    }

    const measure::ThroughputMeter meter{graph, executor.backend(), executor.plan().capacity,
                                         measure_limits, adapters.all()};
    const auto record = [&](const Throughput& result) {
      report["results"].push_back(to_json(result));
      if (!json_) print_row(result);
    };
    if (image_size_) record(measure_encoder(executor));
    for (const Workload& workload : workloads) record(meter.measure(workload, repeats_, profile_));
    if (json_) std::cout << to_text(report, 2) << '\n';
    return 0;
  }

 private:
  Throughput measure_encoder(loading::Executor& executor) const {
    loading::EncoderRunner* encoder = executor.encoder();
    if (encoder == nullptr) fail("--image-size needs a model with a vision tower");
    const size_t side = ceil_div(*image_size_, executor.source().processor->token_side());
    if (side * side > encoder->max_tokens()) {
      fail("that image has {} tokens, and there is room for {}", side * side,
           encoder->max_tokens());
    }
    const graph::Graph& graph = encoder->definition().graph;
    const auto measure_limits = limits_of(
        encoder->backend(), {graph, encoder->backend().rounding()}, kMaxProbeBytes / 8, executor);
    const size_t patches = backends::PatchStep::capacity_for(graph, side * side).tokens;
    return measure::ThroughputMeter{graph, encoder->backend(), executor.plan().encoder,
                                    measure_limits}
        .measure({Workload::Phase::kTower, 1, 0, patches}, repeats_, profile_);
  }

  std::vector<Workload> plan(size_t max_model_len) const {
    constexpr size_t kUsualDepth = 4096;
    const size_t longest = std::max(prompt_tokens_, decode_tokens_);
    std::vector<size_t> depths = depths_;
    if (depths.empty() && kUsualDepth + longest <= max_model_len) depths.push_back(kUsualDepth);
    std::erase(depths, 0);
    depths.insert(depths.begin(), 0);

    std::vector<Workload> workloads;
    const auto add = [&](const Workload& workload) {
      if (workload.tokens == 0) return;
      if (workload.depth + workload.tokens > max_model_len) {
        fail("{} tokens at depth {} exceed the longest sequence, {}", workload.tokens,
             workload.depth, max_model_len);
      }
      workloads.push_back(workload);
    };
    for (const size_t depth : depths) {
      add({Workload::Phase::kPrefill, 1, depth, prompt_tokens_});
      for (const size_t sequences : depth == 0 ? batch_sizes_ : std::vector<size_t>{1}) {
        add({Workload::Phase::kDecode, sequences, depth == 0 ? batch_depth_ : depth,
             decode_tokens_});
      }
    }
    return workloads;
  }

  loading::Options options_;
  size_t prompt_tokens_ = 512;
  size_t decode_tokens_ = 32;
  std::vector<size_t> batch_sizes_;
  size_t batch_depth_ = 0;
  std::vector<size_t> depths_;
  std::optional<size_t> image_size_;
  size_t repeats_ = 5;
  bool profile_ = false;
  bool json_ = false;
};

}  // namespace

std::unique_ptr<Command> bench_command() { return std::make_unique<Bench>(); }

}  // namespace isoline::cli
