#pragma once

#include <optional>

#include "emulator/warp_ops.h"

// What simt_hopper.h asks for. Bulk copies and wgmmas take effect as late as they may.
namespace isoline::emulator {

using backends::cuda::kernels::Floats4;
using backends::cuda::kernels::TensorMap;

inline constexpr uint32_t kFirstSharedAddress = 1024;  // The driver keeps what is before it.

void fence_async_proxy();

void init_mbarrier(uint32_t offset, uint32_t arrivals);
void arrive(uint32_t mbarrier, uint32_t expected_bytes);
void arrive_after_copies(uint32_t mbarrier);
void wait_for_phase(uint32_t mbarrier, uint32_t parity);
void copy_bulk(uint32_t offset, const void* from, uint32_t bytes, uint32_t mbarrier);

// What the emulated driver puts in a TensorMap.
struct BoxedMatrix {
  const std::byte* data;
  uint64_t row_bytes;
  uint64_t rows;
  uint64_t stride;
  uint32_t box_bytes;
  uint32_t box_rows;
  bool is_swizzled;
};
void copy_box(uint32_t offset, const TensorMap& map, uint32_t column, uint32_t row,
              uint32_t mbarrier);

// The blocks of a pair run in turn, and each acts for the other too. That is faithful if both make
// the same calls, which is checked.
void pair_barrier();
void arrive_in_pair(uint32_t mbarrier);
void copy_bulk_to_pair(uint32_t offset, const void* from, uint32_t bytes, uint32_t mbarrier,
                       uint32_t owner);
void copy_halves_to_pair(uint32_t offset, const TensorMap& map, uint32_t column, uint32_t row,
                         uint32_t rows, uint32_t mbarrier);

// One lane's operands. A is in its registers, or else has a descriptor.
struct WgmmaLane {
  std::optional<DType> type;  // None for bytes.
  uint32_t octets;
  void* c;  // Floats4s, or Words4s for bytes.
  const Words4* a;
  uint64_t a_descriptor;
  uint64_t b_descriptor;
  bool transposes_b;
  bool goes_on = true;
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
