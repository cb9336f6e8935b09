#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "base/range.h"

namespace isoline::collective {

using Bytes = std::span<const std::byte>;

enum class Wait : uint8_t {
  kBounded,    // For ranks that are in the midst of a step.
  kUnbounded,  // For one that is idle or loading, for as long as it lives.
};

// One rank's end of a channel to all the others. One thread uses it at a time. Once any rank has
// failed, its functions throw an Error that names that rank.
class Link {
 public:
  Link() = default;
  Link(const Link&) = delete;
  Link& operator=(const Link&) = delete;
  virtual ~Link() = default;

  virtual size_t rank() const = 0;

  // Room for this rank's message in the next exchange, which a sender must ask for.
  virtual std::span<std::byte> outbox(size_t bytes) = 0;

  // Every rank in `from` sends to every rank in `to`; all of them make the same call. A receiver
  // gets the messages in the senders' order, and they last until it next uses the link.
  virtual std::span<const Bytes> exchange(Range from, Range to, Wait wait = Wait::kBounded) = 0;
};

}  // namespace isoline::collective
