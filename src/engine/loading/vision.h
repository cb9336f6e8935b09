#pragma once

#include <functional>
#include <memory>
#include <mutex>

#include "backends/interface/backend.h"
#include "base/thread_pool.h"
#include "engine/loading/ranks.h"
#include "media/encoder_input.h"

namespace isoline::engine {

// A vision tower that is loaded. It has threads of its own, so that the operating system shares the
// cores between an encoder input and the language model's steps, however long the encoder input
// takes. Any thread may call it.
class Vision {
 public:
  // `capacity` is that for the largest encoder input.
  Vision(const ModelSource& source, const Options& options, const backends::Capacity& capacity,
         const Ranks& ranks);

  const models::Tower& tower() const { return tower_; }
  size_t max_tokens() const { return capacity_.outputs; }  // Of one encoder input.
  backends::Backend& backend() { return *backend_; }

  // A row of features for each token. `go_on` is called between ops, and may throw.
  Matrix encode(const media::EncoderInput& encoder_input, const backends::LoadedAdapter* adapter,
                const std::function<void()>& go_on);

  // Holds every op to the reference, on a small encoder input. Returns how many values it compared.
  size_t check(verify::Depth depth, const graph::Adapter* adapter = nullptr,
               const backends::LoadedAdapter* loaded = nullptr);

 private:
  void add_position(media::Size patches, size_t row, size_t column, std::span<float> out) const;

  const models::Tower& tower_;
  media::Patching patching_;
  backends::Capacity capacity_;
  Matrix positions_;
  std::mutex mutex_;
  ThreadPool pool_;
  std::unique_ptr<backends::Backend> backend_;
};

}  // namespace isoline::engine
