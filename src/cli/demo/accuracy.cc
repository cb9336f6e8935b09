#include "cli/demo/accuracy.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <iostream>

#include "backends/reference/backend.h"
#include "base/file.h"
#include "base/log.h"
#include "text/detokenizer.h"
#include "text/jinja/printing.h"
#include "verify/html_report.h"

namespace isoline::cli::demo {
namespace {

using verify::ExpectedOutputs;
using verify::Tokens;

ExpectedOutputs find_expected(loading::Executor& executor, const Options& options,
                              const LoadedAdapters& adapters, const Tokens& prompt, size_t steps) {
  if (options.expected_outputs_path) {
    ExpectedOutputs expected = verify::read_expected_outputs(
        *options.expected_outputs_path, prompt, options.batch_size, executor.vocabulary_size());
    if (expected.steps < steps) {
      log::warning("{} holds {} steps, so only that many of {} are checked",
                   *options.expected_outputs_path, expected.steps, steps);
    }
    expected.steps = std::min(expected.steps, steps);
    for (Tokens& row : expected.continuations) row.resize(expected.steps);
    return expected;
  }
  log::info("generating {} expected tokens on the reference backend", steps);
  const auto reference =
      backends::reference::make_backend(executor.source().model.graph, executor.pool());
  backends::FixedBatch batch(*reference, executor.plan().capacity, 1, prompt.size() + steps);
  const auto adapter = adapters.first() != nullptr ? reference->load(*adapters.first()) : nullptr;
  batch.use_adapters({adapter.get()});
  return verify::generate_expected_outputs(
      batch, prompt, steps, executor.input_processor().end_tokens(), options.batch_size);
}

Tokens joined(Tokens prompt, const Tokens& continuation, size_t count = SIZE_MAX) {
  prompt.insert(
      prompt.end(), continuation.begin(),
      continuation.begin() + static_cast<ptrdiff_t>(std::min(count, continuation.size())));
  return prompt;
}

std::string decode_all(const loading::Executor& executor, const std::vector<Tokens>& rows) {
  std::vector<std::string> texts;
  for (const Tokens& row : rows) {
    texts.push_back(text::decode(executor.input_processor().tokenizer(), row, true));
  }
  return python_list(texts);
}

void print_outputs(std::string_view side, const loading::Executor& executor,
                   const std::vector<Tokens>& rows) {
  std::cout << fmt::format("{0} Output: {1} {2}\n{0} Logits Shape: torch.Size([{3}, {4}, {5}])\n",
                           side, decode_all(executor, rows), rows, rows[0].size(), rows.size(),
                           executor.vocabulary_size())
            << std::flush;
}

verify::Drift trace(loading::Executor& executor, const LoadedAdapters& adapters,
                    const Tokens& tokens) {
  log::info("comparing each op with the reference backend over {} tokens", tokens.size());
  return verify::trace_drift(executor.backend(), executor.plan().capacity, tokens, executor.pool(),
                             adapters.first());
}

double tightest(const verify::Tolerances& tolerances) {
  return std::ranges::min(tolerances.by_top_k, {}, &verify::Tolerance::relative).relative;
}

// The expected tokens were chosen with the end of the sequence masked. This is how many there
// would have been without the mask.
size_t natural_length(const ExpectedOutputs& expected, size_t row, const Tokens& end_tokens) {
  for (size_t step = 0; step < expected.steps; ++step) {
    const std::vector<float> logits = expected.logits(step, row);
    const auto best = std::ranges::max_element(logits) - logits.begin();
    if (std::ranges::count(end_tokens, best) != 0) return step;
  }
  return expected.steps;
}

}  // namespace

std::string python_list(const std::vector<std::string>& texts) {
  return text::jinja::to_repr(text::jinja::List(texts.begin(), texts.end()));
}

void check_tokens(loading::Executor& executor, const Options& options, const Tokens& prompt,
                  const LoadedAdapters& adapters) {
  std::cout << "\nChecking accuracy by token matching\n";
  const size_t length =
      std::min(options.max_length(), options.num_tokens_to_check.value_or(SIZE_MAX));
  if (length <= prompt.size()) {
    fail("token matching counts the prompt, so checking {} tokens would check nothing after its {}",
         length, prompt.size());
  }
  const Tokens& end_tokens = executor.input_processor().end_tokens();
  const ExpectedOutputs expected =
      find_expected(executor, options, adapters, prompt, length - prompt.size());
  backends::FixedBatch batch(executor.backend(), executor.plan().capacity, options.batch_size,
                             length);
  if (adapters.first() != nullptr) batch.use_adapters({adapters.all().front()});
  std::vector<Tokens> actual =
      verify::generate_greedily(batch, std::vector(batch.size(), prompt), expected.steps, {}, {});

  std::vector<Tokens> wanted;
  for (size_t row = 0; row < batch.size(); ++row) {
    wanted.push_back(
        joined(prompt, expected.continuations[row], natural_length(expected, row, end_tokens)));
    actual[row] = joined(prompt, actual[row],
                         std::ranges::find_first_of(actual[row], end_tokens) - actual[row].begin());
  }
  std::cout << fmt::format("Expected output: {}\nActual output  : {}\n",
                           decode_all(executor, wanted), decode_all(executor, actual));
  for (size_t row = 0; row < batch.size(); ++row) {
    if (actual[row] == wanted[row]) continue;
    const Tokens common(wanted[row].begin(), std::ranges::mismatch(wanted[row], actual[row]).in1);
    std::cout << fmt::format(
        "Actual: {}\nExpected: {}\n{}\n", actual, wanted,
        trace(executor, adapters, common).explain(tightest(options.tolerances)));
    fail("token matching failed: batch {} differs at token {}", row, common.size());
  }
  std::cout << "The output from isoline is accurate!\n";
}

bool check_logits(loading::Executor& executor, const Options& options, const Tokens& prompt,
                  const LoadedAdapters& adapters) {
  std::cout << "\nChecking accuracy by logit matching\n";
  const size_t steps =
      std::min(options.seq_len - prompt.size(), options.num_tokens_to_check.value_or(SIZE_MAX));
  const ExpectedOutputs expected = find_expected(executor, options, adapters, prompt, steps);
  print_outputs("Expected", executor, expected.continuations);

  backends::FixedBatch batch(executor.backend(), executor.plan().capacity, options.batch_size,
                             prompt.size() + steps);
  if (adapters.first() != nullptr) batch.use_adapters({adapters.all().front()});
  const verify::LogitMatch match = verify::match_logits(
      batch, prompt, expected, executor.input_processor().end_tokens(), options.tolerances,
      [&](const std::vector<Tokens>& rows) { print_outputs("Actual", executor, rows); });
  std::cout << match.summary() << '\n' << std::flush;

  const auto failure = match.first_failure();
  if (!failure && !options.report) return true;
  const auto [row, step] = failure.value_or(verify::LogitMatch::Place{0, expected.steps - 1});
  const verify::Drift drift =
      trace(executor, adapters, joined(prompt, expected.continuations[row], step));
  const std::string explanation = failure ? drift.explain(tightest(options.tolerances)) : "";
  if (failure) std::cout << explanation << '\n';
  if (options.report) {
    write_file_atomically(*options.report,
                          verify::html_report(options.engine.model, match, drift, explanation));
    std::cout << "Wrote the report to " << *options.report << '\n';
  }
  return !failure;
}

}  // namespace isoline::cli::demo
