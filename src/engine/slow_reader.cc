#include "engine/slow_reader.h"

#include "base/flush_denormals.h"

namespace isoline::engine {
namespace {

RequestState::SampleResult read_row(const RequestState& work, std::span<const float> row) {
  const FlushDenormals flush;  // As on the engine's pool, so that the choice is the same.
  try {
    Sampler sampler(backends::cpu::select_kernels());
    return work.read_slowly(row, sampler);
  } catch (const std::exception& error) {
    return {.failure = Finish{Finish::Reason::kError, error.what()}};
  }
}

}  // namespace

void SlowReader::add(const std::shared_ptr<RequestState>& work, std::span<const float> row) {
  const uint64_t request = work->sequence().request;
  const std::lock_guard lock(mutex_);
  orders_[request].push_back({work, {row.begin(), row.end()}});
  if (orders_[request].size() == 1) take_turn(request);
}

std::vector<SlowReader::Result> SlowReader::take_results() {
  const std::lock_guard lock(mutex_);
  return std::exchange(results_, {});
}

void SlowReader::take_turn(uint64_t request) {
  threads_.try_post([this, request] { read_next(request); });
}

void SlowReader::read_next(uint64_t request) {
  std::unique_lock lock(mutex_);
  std::deque<Order>& orders = orders_[request];
  const Order order = std::move(orders.front());
  lock.unlock();
  std::shared_ptr<RequestState> work = order.work.lock();  // Null if it has been cancelled.
  RequestState::SampleResult result =
      work ? read_row(*work, order.row) : RequestState::SampleResult();

  lock.lock();
  if (work) results_.emplace_back(std::move(work), std::move(result));
  orders.pop_front();
  if (orders.empty()) {
    orders_.erase(request);
  } else {
    take_turn(request);
  }
  lock.unlock();
  on_done_();
}

}  // namespace isoline::engine
