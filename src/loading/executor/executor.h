#pragma once

#include <atomic>
#include <memory>

#include "base/digest.h"
#include "base/mapped_file.h"
#include "base/thread_pool.h"
#include "loading/executor/encoder_runner.h"
#include "loading/executor/ranks.h"
#include "loading/executor/served_model.h"

namespace isoline::loading {

// One replica of a model: its ranks, and its backends with their weights and KV cache. It has
// passed its self-check and is ready for steps.
class Executor {
 public:
  struct Verdict {
    std::optional<std::string> summary;  // None if the self-check is off.
    bool near_chance = false;            // At predicting ordinary text.
  };

  struct CheckPrompt {
    std::vector<TokenId> tokens;
    bool is_text;  // Else there is no tokenizer, and they mean nothing.
  };

  // Opens the options' model, unless it is given the one that another executor has opened.
  explicit Executor(Options options, std::shared_ptr<const LoadedModel> model = nullptr,
                    const Replica& replica = {});

  ServedModel served() const { return {options_, model_, plan_}; }
  const Options& options() const { return options_; }
  const std::shared_ptr<const LoadedModel>& model() const { return model_; }
  const ModelSource& source() const { return model_->source; }
  const InputProcessor& input_processor() const { return *model_->input_processor; }
  const MemoryPlan& plan() const { return plan_; }
  size_t vocabulary_size() const { return source().model.graph.vocabulary_size(); }
  const Verdict& verdict() const { return verdict_; }
  CheckPrompt check_prompt() const;
  std::string device() const;
  // Once a rank has failed, so does every step.
  const collective::Group& ranks() const { return ranks_.group(); }
  // Why no step can succeed any more: a rank has failed, or mapped weights have been written to.
  std::optional<std::string> failure() const;
  const ShardPlacement& placement() const { return ranks_.placement(); }

  // Identifies all that determines the logits' bits. It reads a checkpoint again, on the pool.
  Digest fingerprint();
  // What a compiled model keeps, to stand in for the self-check that has just passed.
  artifact::Results results();

  ThreadPool& pool() { return pool_; }
  backends::Backend& backend() { return *backend_; }
  backends::Runner& runner() { return *runner_; }
  // A pool that is free while the runner works.
  ThreadPool& spare_pool() { return runner_occupies_pool_ ? lone_thread_ : *step_pool_; }
  EncoderRunner* encoder() { return encoder_.get(); }  // Null without an encoder.
  backends::Backend* draft() { return draft_.get(); }  // Null unless the source has one.
  backends::Runner& draft_runner() { return *draft_runner_; }

  // While several threads use the backend or the pool, each must hold this. It is handed over in
  // turn.
  std::unique_lock<std::mutex> take_backend();
  bool is_backend_wanted() const { return waiting_for_backend_ > 0; }

 private:
  backends::Runner* runner_for(backends::Backend& backend, ThreadPool& pool, bool is_async);
  void check_self();
  bool repeats_saved_results();
  void pass(std::string summary);
  void warn_if_near_chance();

  Options options_;
  Ranks ranks_;
  std::shared_ptr<const LoadedModel> model_;
  ThreadPool pool_;
  ThreadPool* step_pool_ = &pool_;  // For the work between steps, such as sampling.
  MemoryPlan plan_;
  std::unique_ptr<backends::Backend> backend_;
  std::unique_ptr<EncoderRunner> encoder_;
  std::unique_ptr<backends::Backend> draft_;
  std::vector<std::unique_ptr<backends::Runner>> host_runners_;
  backends::Runner* runner_ = nullptr;
  backends::Runner* draft_runner_ = nullptr;
  bool runner_occupies_pool_ = false;
  ThreadPool lone_thread_{1};
  std::set<std::shared_ptr<const MappedFile>> mapped_weights_;
  double perplexity_ = 0;  // Of a real text, if the self-check had one.
  Verdict verdict_;
  std::atomic<size_t> waiting_for_backend_ = 0;
  std::mutex turnstile_;
  std::mutex backend_mutex_;
};

}  // namespace isoline::loading
