#pragma once

#include <functional>
#include <memory>
#include <mutex>

#include "backends/interface/backend.h"
#include "base/thread_pool.h"
#include "loading/executor/ranks.h"
#include "media/encoder_input.h"

namespace isoline::loading {

// A vision encoder that is loaded. It has threads of its own, so that the operating system shares
// the cores between an encoder input and the language model's steps, however long the encoder input
// takes. Any thread may call it.
class EncoderRunner {
 public:
  // `capacity` is that for the largest encoder input.
  EncoderRunner(const ModelSource& source, const Options& options,
                const backends::Capacity& capacity, const Ranks& ranks);

  const models::Encoder& definition() const { return encoder_; }
  size_t max_tokens() const { return capacity_.outputs; }  // Of one encoder input.
  backends::Backend& backend() { return *backend_; }

  // A row of features for each token. `go_on` is called between ops, and may throw.
  Matrix encode(const media::EncoderInput& encoder_input, const backends::LoadedAdapter* adapter,
                const std::function<void()>& go_on);

  // Holds every op to the reference, on a small encoder input. Returns how many values it compared.
  size_t check(verify::Depth depth, const graph::Adapter* adapter = nullptr,
               const backends::LoadedAdapter* loaded = nullptr);

 private:
  const models::Encoder& encoder_;
  models::Encoder::PatchReader read_patch_;
  backends::Capacity capacity_;
  std::mutex mutex_;
  ThreadPool pool_;
  std::unique_ptr<backends::Backend> backend_;
};

}  // namespace isoline::loading
