#include <iostream>

#include "base/log.h"
#include "cli/command.h"
#include "cli/demo/accuracy.h"
#include "cli/demo/benchmark.h"
#include "cli/signals.h"
#include "config/compiled_flags.h"
#include "engine/engine.h"
#include "engine/update_queue.h"
#include "loading/executor/device_choice.h"
#include "loading/executor/follower.h"
#include "text/detokenizer.h"

namespace isoline::cli {
namespace demo {
namespace {

using verify::Tokens;

// A long benchmark should not end in a report that cannot be saved.
void check_writable(const std::filesystem::path& file) {
  const std::filesystem::path folder = std::filesystem::absolute(file).parent_path();
  if (!std::filesystem::is_directory(folder) || std::filesystem::is_directory(file)) {
    fail("cannot write {}: it must be a file in a folder that exists", file.string());
  }
}

class Run final : public Command {
 public:
  std::string name() const override { return "run"; }
  std::string summary() const override {
    return "Check accuracy, generate and benchmark, as inference_demo does";
  }
  Flags flags() override { return flags_of(options_); }

  int run() override {
    options_.validate();
    if (options_.report) check_writable(*options_.report);
    if (options_.benchmark) check_writable(options_.benchmark_report_path);
    const BenchmarkShape shape(options_);
    options_.engine.max_model_len =
        std::max(options_.seq_len, options_.benchmark ? shape.prompt + shape.output : 0);
    options_.engine.max_num_seqs = options_.batch_size;
    options_.quantization.apply(options_.engine);
    options_.dry_run ? loading::choose_device(options_.engine)
                     : config::prepare_model(options_.engine);
    if (loading::is_follower()) return follow_leader(options_.engine);
    loading::Executor executor(options_.engine);
    check_model(executor.source());
    const LoadedAdapters adapters(executor, options_.row_adapters());
    if (options_.dry_run || options_.engine.compile.only) return 0;

    const std::vector<Tokens> prompts =
        encode_prompts(executor.input_processor().tokenizer(), executor.vocabulary_size());
    const loading::SamplingParams params = sampling_params(executor);
    bool accurate = true;
    switch (options_.check) {
      case Check::kNone: std::cout << "\nSkipping accuracy check\n"; break;
      case Check::kTokens: check_tokens(executor, options_, prompts[0], adapters); break;
      case Check::kLogits: accurate = check_logits(executor, options_, prompts[0], adapters); break;
    }
    generate(executor, prompts, params);
    if (!accurate) fail("logit matching failed");
    if (options_.benchmark) run_benchmark(executor, options_, params, adapters);
    return 0;
  }

 private:
  void check_model(const loading::ModelSource& source) const {
    if (source.pooling)
      fail("{} makes embeddings, and does not generate text", options_.engine.model);
    if (options_.model_type && options_.model_type != source.model.family) {
      fail("--model-type is {}, but {} is a {} model", *options_.model_type, options_.engine.model,
           source.model.family);
    }
    if (options_.attention_dtype && options_.attention_dtype != source.dtype) {
      fail("--attention-dtype must be the model's own, {}", name_of(source.dtype));
    }
  }

  // No chat template is applied.
  std::vector<Tokens> encode_prompts(const text::Tokenizer& tokenizer,
                                     size_t vocabulary_size) const {
    std::vector<Tokens> prompts;
    const size_t limit = std::min(options_.max_context_length(), options_.max_length() - 1);
    for (const std::string& text : options_.prompts) {
      Tokens& prompt = prompts.emplace_back(tokenizer.encode(text, true));
      if (prompt.empty()) fail("a prompt is empty");
      loading::check_token_ids(prompt, vocabulary_size, "prompt");
      if (prompt.size() <= limit) continue;
      if (!options_.allow_input_truncation) {
        fail(
            "a prompt has {} tokens, and the limit is {}; raise --max-context-length and "
            "--seq-len, or pass --allow-input-truncation",
            prompt.size(), limit);
      }
      log::warning("cutting a prompt of {} tokens to its first {}", prompt.size(), limit);
      prompt.resize(limit);
    }
    if (prompts.size() == 1) prompts.resize(options_.batch_size, Tokens(prompts[0]));
    return prompts;
  }

  loading::SamplingParams sampling_params(const loading::Executor& executor) const {
    loading::SamplingParams params = executor.input_processor().default_params();
    params.temperature = options_.do_sample ? options_.temperature : 0;
    params.top_k = options_.top_k;
    params.top_p = options_.top_p;
    params.validate(executor.vocabulary_size(), 0);
    return params;
  }

  void generate(loading::Executor& executor, const std::vector<Tokens>& prompts,
                loading::SamplingParams params) const {
    std::cout << "\nGenerating outputs...\nPrompts: " << python_list(options_.prompts) << '\n'
              << std::flush;
    const loading::ServedModel model = executor.served();
    engine::Admission admission(model);
    engine::AdapterNames names;
    engine::Engine engine(executor);
    engine.adapters().add_given(names);
    const std::vector<std::string> adapters = options_.row_adapters();
    std::vector<engine::UpdateQueue> queues(prompts.size());
    for (size_t row = 0; row < prompts.size(); ++row) {
      params.max_tokens = options_.max_length() - prompts[row].size();
      engine::Request request{prompts[row], params};
      if (!adapters.empty()) request.adapter = names.find(adapters[row]);
      admission.validate(request);
      engine.add({admission.make_job(std::move(request), queues[row].listener(), {})});
    }
    std::cout << "Generated outputs:\n";
    for (size_t row = 0; row < prompts.size(); ++row) {
      Tokens tokens = prompts[row];
      for (bool finished = false; !finished;) {
        const engine::Update update = queues[row].pop();
        finished = update.finish.has_value();
        if (finished) update.finish->throw_if_error();
        tokens.push_back(*update.token);
      }
      std::cout << fmt::format("Output {}: {}\n", row,
                               text::decode(executor.input_processor().tokenizer(), tokens, true))
                << std::flush;
    }
  }

  Options options_;
};

}  // namespace
}  // namespace demo

std::unique_ptr<Command> run_command() { return std::make_unique<demo::Run>(); }

}  // namespace isoline::cli
