#include "engine/slow_reader.h"

#include "backends/sampling/sampler.h"

namespace isoline::engine {
namespace {

SlowReader::Result read_row(const std::shared_ptr<RequestState>& work, std::span<const float> row) {
  try {
    const RequestState::SamplePlan plan =
        work->plan(work->sequence().tokens.size() - 1, /*is_hurried=*/false);
    return {work, plan.failure, backends::Sampler().sample(row, plan.spec)};
  } catch (const std::exception& error) {
    return {work, Finish{Finish::Reason::kError, error.what()}};
  }
}

}  // namespace

void SlowReader::add(const std::shared_ptr<RequestState>& work, std::vector<float> row) {
  const uint64_t request = work->sequence().request;
  const std::lock_guard lock(mutex_);
  orders_[request].push_back({work, std::move(row)});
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
  const std::shared_ptr<RequestState> work = order.work.lock();  // Null if it has been cancelled.
  Result result = work ? read_row(work, order.row) : Result();

  lock.lock();
  if (work) results_.push_back(std::move(result));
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
