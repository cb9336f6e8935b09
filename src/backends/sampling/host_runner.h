#pragma once

#include <future>

#include "backends/interface/backend.h"
#include "backends/sampling/sampler.h"
#include "base/task_queue.h"
#include "base/thread_pool.h"

namespace isoline::backends {

// The runner for a backend whose logits arrive in the host's memory.
class HostRunner final : public Runner {
 public:
  // If `is_async`, it works on a thread of its own, and `pool` is busy until `collect` returns.
  // Otherwise each call does its work before it returns.
  HostRunner(Backend& backend, ThreadPool& pool, bool is_async);

  void submit(const Step& step) override;
  void sample(std::vector<SampleSpec> specs) override;
  std::vector<Sample> collect() override;

 private:
  std::future<void> start(std::function<void()> work);

  Backend& backend_;
  ThreadPool& pool_;
  std::vector<Sampler> samplers_;  // By thread.
  MatrixView logits_;
  std::vector<Sample> samples_;
  std::shared_future<void> stepped_;
  std::future<void> sampled_;
  std::optional<TaskQueue> thread_;
};

}  // namespace isoline::backends
