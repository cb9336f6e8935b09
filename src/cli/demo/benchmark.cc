#include "cli/demo/benchmark.h"

#include <iostream>

#include "backends/interface/fixed_batch.h"
#include "backends/sampling/sampler.h"
#include "base/file.h"
#include "base/json.h"
#include "base/random.h"
#include "base/stopwatch.h"
#include "engine/requests/sampling_rules.h"
#include "measure/statistics.h"

namespace isoline::cli::demo {
namespace {

constexpr size_t kRuns = 20;
constexpr size_t kPromptIds = 100;  // Prompts are drawn from the ids below this.

struct Timings {
  measure::Samples whole;
  measure::Samples prefill;
  measure::Samples decode;
};

// Always to the full length, so that the end of a sequence cannot flatter the figures.
void generate(loading::Executor& executor, const Options& options,
              const loading::SamplingParams& params, const LoadedAdapters& adapters,
              Timings& timings) {
  const BenchmarkShape shape(options);
  std::vector<std::vector<TokenId>> inputs(options.batch_size);
  for (size_t row = 0; row < inputs.size(); ++row) {
    for (size_t i = 0; i < shape.prompt; ++i) {
      inputs[row].push_back(static_cast<TokenId>(RandomStream(row).bits(i) %
                                                 std::min(kPromptIds, executor.vocabulary_size())));
    }
  }
  std::vector<std::vector<TokenId>> sequences = inputs;
  std::vector<engine::SamplingRules> rules;
  for (loading::SamplingParams seeded = params; const std::vector<TokenId>& prompt : inputs) {
    seeded.seed = std::ssize(rules);
    rules.emplace_back(seeded, prompt, executor.vocabulary_size());
  }
  backends::Sampler sampler;
  const auto choose = [&](size_t row, size_t position, std::span<const float> logits) {
    const backends::Sample sample = sampler.sample(logits, rules[row].next());
    if (!sample.is_finite) fail("the model's logits at position {} are not finite", position);
    sequences[row].push_back(sample.token);
    rules[row].push(sample.token);
  };

  backends::FixedBatch batch(executor.backend(), executor.plan().capacity, inputs.size(),
                             shape.prompt + shape.output);
  batch.use_adapters(adapters.all());
  const Stopwatch whole;
  for (size_t i = 0; i < shape.output; ++i) {
    const Stopwatch step;
    batch.append(inputs, backends::FixedBatch::Wanted::kLast, {.on_logits = choose});
    (i == 0 ? timings.prefill : timings.decode).add(step.seconds());
    for (size_t row = 0; row < inputs.size(); ++row) inputs[row] = {sequences[row].back()};
  }
  timings.whole.add(whole.seconds());
}

Json section(const measure::Samples& seconds, size_t tokens_credited) {
  if (seconds.size() == 0) return nullptr;
  Json json;
  for (const int percent : {50, 90, 95, 99, 100}) {
    json[fmt::format("latency_ms_p{}", percent)] = 1000 * seconds.percentile(percent);
  }
  json["latency_ms_avg"] = 1000 * seconds.mean();
  json["throughput"] = static_cast<double>(kRuns * tokens_credited) / seconds.sum();
  return json;
}

}  // namespace

BenchmarkShape::BenchmarkShape(const Options& options)
    : prompt(options.max_context_length() /
             (options.max_context_length() == options.max_length() ? 2 : 1)),
      output(options.max_new_tokens() != 0 ? options.max_new_tokens()
                                           : options.max_length() - prompt) {}

void run_benchmark(loading::Executor& executor, const Options& options,
                   const loading::SamplingParams& params, const LoadedAdapters& adapters) {
  Timings warm_up;
  Timings timings;
  std::cout << fmt::format("Starting end-to-end benchmark with {}\n", kRuns) << std::flush;
  for (size_t run = 0; run <= kRuns; ++run) {
    generate(executor, options, params, adapters, run == 0 ? warm_up : timings);
  }

  const size_t batch = options.max_batch_size.value_or(options.batch_size);
  const size_t decoded = options.max_new_tokens() != 0
                             ? options.max_new_tokens()
                             : options.max_length() - options.max_context_length() / 2;
  const Json report = {
      {"e2e_model", section(timings.whole, batch * options.max_length())},
      {"context_encoding_model", section(timings.prefill, batch * options.max_context_length())},
      {"token_generation_model", section(timings.decode, batch * decoded)}};
  std::cout << "Benchmark completed and its result is as following\n" << to_text(report, 4) << '\n';
  write_file_atomically(options.benchmark_report_path, to_text(report));
  std::cout << "Completed saving result to " << options.benchmark_report_path << '\n';

  // The formulas above credit the prompt as output, and one token more than there were steps.
  const auto rows = static_cast<double>(options.batch_size);
  std::cout << fmt::format(
      "Generated tokens per second: {:.2f} end to end",
      rows * static_cast<double>(BenchmarkShape(options).output) / timings.whole.mean());
  if (timings.decode.size() != 0) {
    std::cout << fmt::format(", {:.2f} while decoding", rows / timings.decode.mean());
  }
  std::cout << '\n';
}

}  // namespace isoline::cli::demo
