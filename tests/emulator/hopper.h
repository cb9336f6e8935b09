#pragma once

#include "emulator/warp_ops.h"

// What simt_hopper.h asks for. Bulk copies and wgmmas take effect as late as they may.
namespace isoline::emulator {

using backends::cuda::kernels::Floats4;

inline constexpr uint32_t kFirstSharedAddress = 1024;  // The driver keeps what is before it.

void fence_async_proxy();

void init_mbarrier(uint32_t offset, uint32_t arrivals);
void arrive(uint32_t mbarrier, uint32_t expected_bytes);
void arrive_after_copies(uint32_t mbarrier);
void wait_for_phase(uint32_t mbarrier, uint32_t parity);
void copy_bulk(uint32_t offset, const void* from, uint32_t bytes, uint32_t mbarrier);

// One lane's operands. A is in its registers, or else has a descriptor.
struct WgmmaLane {
  DType type;
  uint32_t octets;
  Floats4* c;
  const Words4* a;
  uint64_t a_descriptor;
  uint64_t b_descriptor;
  bool transposes_b;
};

void begin_wgmmas();
void wgmma(const WgmmaLane& lane);
void commit_wgmmas();
void wait_for_wgmmas(uint32_t pending_groups);

// The address of a 16-bit element, by its row of A or column of B, and its depth.
uint32_t address_in(uint64_t descriptor, bool is_transposed, uint32_t index, uint32_t k);

// For the scheduler.
void begin_hopper_block();
void end_hopper_block();

}  // namespace isoline::emulator
