#include "engine/multimodal/encoder_worker.h"

#include <algorithm>

namespace isoline::engine {
namespace {

constexpr size_t kMaxKept = 4096;

}  // namespace

EncoderWorker::EncoderWorker(loading::EncoderRunner& encoder, size_t cache_bytes,
                             std::function<void()> on_done)
    : encoder_(encoder), cache_bytes_(cache_bytes), on_done_(std::move(on_done)) {}

std::shared_ptr<const EncoderWorker::Encoding> EncoderWorker::request(
    const Digest& key, std::shared_ptr<const media::EncoderInput> encoder_input,
    std::shared_ptr<const backends::LoadedAdapter> adapter) {
  const std::lock_guard lock(mutex_);
  std::shared_ptr<Encoding> encoding = known_[key].lock();
  ++queries_;
  if (encoding) {
    ++hits_;
    const auto place = std::ranges::find(kept_, encoding);
    if (place != kept_.end()) kept_.splice(kept_.begin(), kept_, place);
    return encoding;
  }
  known_[key] = encoding = std::make_shared<Encoding>();
  orders_.try_post([this, order = Order{key, std::move(encoder_input), std::move(adapter),
                                        encoding}] { encode(order); });
  return encoding;
}

bool EncoderWorker::knows(const Digest& key) {
  const std::lock_guard lock(mutex_);
  const auto found = known_.find(key);
  return found != known_.end() && !found->second.expired();
}

void EncoderWorker::forget_results() {
  const std::lock_guard lock(mutex_);
  kept_.clear();
}

void EncoderWorker::encode(const Order& order) {
  const auto go_on = [&] {
    if (stopping_ || order.encoding.expired()) fail("the image is no longer wanted");
  };
  try {
    go_on();
    finish(order, encoder_.encode(*order.encoder_input, order.adapter.get(), go_on), std::nullopt);
  } catch (const std::exception& error) {
    finish(order, {}, error.what());
  }
  on_done_();
}

void EncoderWorker::finish(const Order& order, Matrix features,
                           std::optional<std::string> failure) {
  const std::lock_guard lock(mutex_);
  std::erase_if(known_, [](const auto& entry) { return entry.second.expired(); });
  const std::shared_ptr<Encoding> encoding = order.encoding.lock();
  if (!encoding) return;
  encoding->features = std::move(features);
  encoding->failure = std::move(failure);
  encoding->done = true;
  if (encoding->failure) return;

  ++encoded_;
  if (encoding->features.values().size_bytes() > cache_bytes_) return;
  kept_.push_front(encoding);
  size_t bytes = 0;
  size_t count = 0;
  kept_.remove_if([&](const std::shared_ptr<Encoding>& each) {
    bytes += each->features.values().size_bytes();
    return bytes > cache_bytes_ || ++count > kMaxKept;
  });
}

}  // namespace isoline::engine
