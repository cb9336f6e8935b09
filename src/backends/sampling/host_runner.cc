#include "backends/sampling/host_runner.h"

#include <algorithm>

namespace isoline::backends {

HostRunner::HostRunner(Backend& backend, ThreadPool& pool, bool is_async)
    : backend_(backend), pool_(pool), samplers_(pool.size()) {
  if (is_async) thread_.emplace(1, SIZE_MAX);
}

void HostRunner::submit(const Step& step) {
  stepped_ = start([this, own = step]() mutable {
    Step now = std::move(own);  // Whatever it owns goes as soon as it has run.
    for (const auto [row, sample] : now.pending) {
      now.tokens[row] = std::max(samples_.at(sample).token, 0);
    }
    logits_ = backend_.run(now, {});
  });
}

void HostRunner::sample(std::vector<SampleSpec> specs) {
  sampled_ = start([this, stepped = stepped_, all = std::move(specs)] {
    samples_.clear();
    stepped.get();
    samples_.resize(all.size());
    pool_.for_each(all.size(), [&](size_t i, size_t thread) {
      samples_[i] = samplers_[thread].sample(logits_.row(all[i].row), all[i]);
    });
  });
}

std::vector<Sample> HostRunner::collect() {
  try {
    sampled_.get();
  } catch (...) {
    stepped_.wait();  // A later step must not outlive the failure.
    throw;
  }
  return samples_;  // A copy, since the next step may be reading its tokens.
}

std::future<void> HostRunner::start(std::function<void()> work) {
  const auto task = std::make_shared<std::packaged_task<void()>>(std::move(work));
  std::future<void> done = task->get_future();
  if (thread_) {
    thread_->try_post([task] { (*task)(); });
  } else {
    (*task)();
  }
  return done;
}

}  // namespace isoline::backends
