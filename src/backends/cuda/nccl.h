#pragma once

#include <atomic>
#include <mutex>
#include <thread>

#include "backends/cuda/nccl_calls.h"
#include "backends/cuda/stream.h"
#include "base/range.h"

namespace isoline::backends::cuda {

// A communicator of NVIDIA's NCCL, which is loaded only when one is wanted.
class Nccl {
 public:
  static bool is_installed();
  static NcclId make_id();

  // All the ranks call it together, with one id. Once `has_failed`, their transfers are cut short:
  // one whose peer has died would hold up its stream for good.
  Nccl(const Stream& stream, const NcclId& id, size_t rank, size_t ranks,
       std::function<bool()> has_failed);
  Nccl(const Nccl&) = delete;
  Nccl& operator=(const Nccl&) = delete;
  ~Nccl();

  // As RankExchange::exchange.
  void exchange(Range from, Range to, std::span<const size_t> sizes, const std::byte* outbox,
                std::byte* inbox);

 private:
  void watch(const std::stop_token& stop, const std::function<bool()>& has_failed);
  void abort();

  const NcclCalls& nccl_;
  const Stream& stream_;
  size_t rank_;
  std::timed_mutex in_use_;
  std::atomic<void*> communicator_ = nullptr;
  std::jthread watcher_;
};

}  // namespace isoline::backends::cuda
