#pragma once

#include "backends/cuda/kernels/numbers.h"

namespace isoline::backends::cuda::kernels {

// Whose turn it is with each of the stages of shared memory that some warps fill and others use. A
// stage has two mbarriers: one tells when it has been filled, and the next when it has been
// emptied.
template <uint32_t kStages>
class StageRing {
 public:
  static_assert(kStages >= 3 && kStages <= 8);

  ISOLINE_DEVICE explicit StageRing(uint32_t mbarriers_at) : at_(mbarriers_at) {}

  // With the arrivals that fill a stage, and that empty it. A barrier must follow.
  ISOLINE_DEVICE void init(uint32_t filling, uint32_t emptying) const {
    if (thread_index() < kStages) {
      init_mbarrier(filled_at(thread_index()), filling);
      init_mbarrier(filled_at(thread_index()) + 8, emptying);
    }
    fence_async_proxy();
  }

  // Calls start(stage, mbarrier) once the next stage is empty.
  template <typename Start>
  ISOLINE_DEVICE void fill(Start start) {
    const uint32_t filled = filled_at(next_.stage);
    wait_for_phase(filled + 8, next_.parity ^ 1U);
    start(next_.advance(), filled);
  }

  // A warp that uses the stages takes them, and gives them back in the same order.
  ISOLINE_DEVICE uint32_t take() {
    wait_for_phase(filled_at(next_.stage), next_.parity);
    return next_.advance();
  }
  // Returns the mbarrier at which it must then arrive.
  ISOLINE_DEVICE uint32_t give_back() { return filled_at(oldest_.advance()) + 8; }

 private:
  struct Cursor {
    ISOLINE_DEVICE uint32_t advance() {
      const uint32_t own = stage;
      if (++stage == kStages) *this = {0, parity ^ 1U};
      return own;
    }

    uint32_t stage = 0;
    uint32_t parity = 0;
  };

  ISOLINE_DEVICE uint32_t filled_at(uint32_t stage) const { return at_ + 16 * stage; }

  uint32_t at_;
  Cursor next_;
  Cursor oldest_;
};

}  // namespace isoline::backends::cuda::kernels
