#pragma once

#include <optional>

#include "backends/cuda/backend.h"
#include "backends/cuda/nccl.h"
#include "collective/link.h"

namespace isoline::backends::cuda {

// Carries bytes from some ranks' GPUs to others'. Ranks of one process copy from each other's
// memory, and their hosts only pass events. Between processes NCCL carries the bytes, or else the
// hosts do.
class RankExchange {
 public:
  RankExchange(const Stream& stream, collective::Link& link, size_t ranks,
               const Settings& settings);

  // All the ranks call it before each step. The first time, they agree on whether to use NCCL.
  void connect();

  size_t rank() const { return link_.rank(); }

  // Every rank in `from` or `to` makes the same call. A sender's message is at `outbox`. A receiver
  // gets them all, one after another, at `inbox`. Both are in the order of the stream.
  void exchange(Range from, Range to, std::span<const size_t> sizes, const std::byte* outbox,
                std::byte* inbox);

 private:
  void copy_from_peers(Range from, Range to, std::span<const size_t> sizes, const std::byte* outbox,
                       std::byte* inbox);
  void pass_through_hosts(Range from, Range to, std::span<const size_t> sizes,
                          const std::byte* outbox, std::byte* inbox);

  const Stream& stream_;
  collective::Link& link_;
  Range all_;
  const Settings& settings_;
  bool is_connected_ = false;
  std::optional<Nccl> nccl_;
  Event sent_;
  Event received_;
};

}  // namespace isoline::backends::cuda
