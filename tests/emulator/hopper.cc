#include "emulator/hopper.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "emulator/scheduler.h"

namespace isoline::emulator {
namespace {

using namespace backends::cuda;
using Access = SharedMemory::Access;

struct Mbarrier {
  struct BulkCopy {
    uint32_t offset;
    uint32_t bytes;
    const std::byte* from;
    uint32_t present = bytes;  // The rest are zeros.
  };

  uint32_t index;
  uint32_t arrivals;
  uint32_t phase = 0;
  uint32_t arrived = 0;
  int64_t missing_bytes = 0;
  std::vector<BulkCopy> bulk_copies;
  std::vector<Scheduler::Copy> copies;
  Ordering::Clock gathered{};
  Ordering::Clock passed{};
};

struct WarpsWgmmas {
  struct Started {
    std::array<WgmmaLane, kWarpSize> lanes;
    uint32_t group;
  };

  std::deque<Started> started;
  uint32_t groups = 0;
  uint32_t count = 0;
  bool has_begun = false;
};

struct PairedCalls {
  uint64_t digest = 0;  // A sum, since the order of a block's warps is free.
  uint64_t first_digest = 0;
  bool is_second = false;
  std::array<uint32_t, kMostWarps> barriers{};
} paired;

void note_paired(std::initializer_list<uint64_t> arguments) {
  if (scheduler.launch().cluster != 2) scheduler.fault("a pair's instruction without a cluster");
  const uint32_t barriers = paired.barriers[Scheduler::warp()];
  if (barriers != 1) scheduler.fault("a use of a pair's other block that may not be running");
  uint64_t hash = 0;
  for (const uint64_t each : arguments) hash = std::rotl((hash + each) * 0x9E37'79B9'7F4A'7C15, 29);
  paired.digest += hash;
}

std::map<uint32_t, Mbarrier> mbarriers;
std::array<WarpsWgmmas, kMostWarps> wgmmas;
std::array<WgmmaLane, kWarpSize> lanes;

bool converge_on_hopper(Stop reason) {
  if (!scheduler.launch().is_on_hopper) scheduler.fault("an instruction that only sm_90a has");
  return scheduler.converge(reason);
}

// Its word in shared memory shows whether its initialization has reached this warp.
Mbarrier& mbarrier_at(uint32_t offset, Access access) {
  const auto found = mbarriers.find(offset);
  if (found == mbarriers.end()) scheduler.fault("an mbarrier that is not initialized");
  scheduler.touch(access, offset, 8, 8, nullptr);
  return found->second;
}

void add_arrivals(Mbarrier& mbarrier, uint32_t count) {
  mbarrier.arrived += count;
  if (mbarrier.arrived <= mbarrier.arrivals) return;
  scheduler.fault("more arrivals than an mbarrier's phase has");
}

void end_phase_if_due(Mbarrier& mbarrier) {
  if (mbarrier.arrived < mbarrier.arrivals || mbarrier.missing_bytes != 0) return;
  const uint32_t bulk = Ordering::kBulkCopies + mbarrier.index;
  for (const auto& [offset, bytes, from, present] : std::exchange(mbarrier.bulk_copies, {})) {
    std::byte* to = scheduler.shared.end_copy(bulk * kWarpSize, offset, bytes);
    std::fill(std::copy_n(from, present, to), to + bytes, std::byte{});
  }
  const uint32_t plain = Ordering::kCopies + mbarrier.index;
  for (const Scheduler::Copy& copy : std::exchange(mbarrier.copies, {})) {
    copy.deliver(plain * kWarpSize);
  }
  for (const uint32_t source : {bulk, plain}) scheduler.ordering.publish(source, mbarrier.gathered);
  mbarrier.passed = mbarrier.gathered;
  mbarrier.arrived = 0;
  ++mbarrier.phase;
}

uint32_t offset_in(uint64_t descriptor, bool is_transposed, uint32_t index, uint32_t k) {
  return address_in(descriptor, is_transposed, index, k) - kFirstSharedAddress;
}

uint32_t first_row() { return Scheduler::warp() % 4 * 16; }

// They are read at some time between the start and the wait, so both count.
void touch_operands(const WgmmaLane& op) {
  const auto touch = [](uint64_t descriptor, bool is_transposed, uint32_t first, uint32_t count) {
    if (descriptor >> 46U != 1U << 16U)
      scheduler.fault("a descriptor without the 128-byte swizzle");
    for (uint32_t i = 0; i < 2 * count; ++i) {
      const uint32_t offset = is_transposed
                                  ? offset_in(descriptor, true, i / 16 * 8, i % 16)
                                  : offset_in(descriptor, false, first + i / 2, i % 2 * 8);
      scheduler.touch(Access::kAsyncRead, offset, 16, 16, nullptr);
    }
  };
  if (op.a == nullptr) touch(op.a_descriptor, false, first_row(), 16);
  touch(op.b_descriptor, op.transposes_b, 0, 8 * op.octets);
}

// Four bytes along the depth lie as two 16-bit elements do.
void multiply_bytes(const std::array<WgmmaLane, kWarpSize>& all) {
  const WgmmaLane& op = all[0];
  std::array<LaneInput, kWarpSize> in;
  std::array<Words4, kWarpSize> out;
  for (uint32_t octet = 0; octet < op.octets; ++octet) {
    for (uint32_t lane = 0; lane < kWarpSize; ++lane) {
      in[lane] = {*all[lane].a, op.goes_on ? static_cast<Words4*>(all[lane].c)[octet] : Words4{}};
      for (int reg = 0; reg < 2; ++reg) {
        const auto [k, column] = place_in_b(static_cast<int>(lane), 4 * reg, 4);
        const uint32_t offset = offset_in(op.b_descriptor, false, 8 * octet + column, k / 2);
        std::memcpy(&in[lane].b[reg], scheduler.shared.at(offset), 4);
      }
    }
    perform(WarpOp::kMmaBytes, scheduler.launch().wgmma_cores, in, out);
    for (uint32_t lane = 0; lane < kWarpSize; ++lane) {
      static_cast<Words4*>(all[lane].c)[octet] = out[lane];
    }
  }
}

void multiply(const std::array<WgmmaLane, kWarpSize>& all) {
  const WgmmaLane& op = all[0];
  touch_operands(op);
  if (!op.type) return multiply_bytes(all);
  const auto read = [](uint16_t& to, uint32_t offset) {
    std::memcpy(&to, scheduler.shared.at(offset), sizeof to);
  };
  MmaFragments warp;
  for (int lane = 0; lane < 32; ++lane) {
    if (op.a != nullptr) std::memcpy(warp.a[lane], all[lane].a, sizeof warp.a[lane]);
    for (int e = 0; e < 8 && op.a == nullptr; ++e) {
      const auto [row, k] = place_in_a(lane, e, 2);
      read(warp.a[lane][e], offset_in(op.a_descriptor, false, first_row() + row, k));
    }
  }
  for (uint32_t octet = 0; octet < op.octets; ++octet) {
    for (int lane = 0; lane < 32; ++lane) {
      for (int e = 0; e < 4; ++e) {
        const auto [k, column] = place_in_b(lane, e, 2);
        read(warp.b[lane][e], offset_in(op.b_descriptor, op.transposes_b, 8 * octet + column, k));
      }
      std::memcpy(warp.c[lane], static_cast<Floats4*>(all[lane].c) + octet, sizeof warp.c[lane]);
    }
    multiply_as_tensor_cores(scheduler.launch().wgmma_cores, *op.type, warp);
    for (int lane = 0; lane < 32; ++lane) {
      std::memcpy(static_cast<Floats4*>(all[lane].c) + octet, warp.c[lane], sizeof warp.c[lane]);
    }
  }
}

}  // namespace

uint32_t address_in(uint64_t descriptor, bool is_transposed, uint32_t index, uint32_t k) {
  const auto field = [&](uint32_t bit) {
    return 16 * static_cast<uint32_t>(descriptor >> bit & 0x3FFFU);
  };
  const uint32_t row = is_transposed ? k : index;
  const uint32_t along = is_transposed ? index / 64 * field(16) + index % 64 * 2 : 2 * k;
  const uint32_t address = field(0) + row / 8 * field(32) + row % 8 * 128 + along;
  return address ^ (address >> 7U & 7U) << 4U;
}

void fence_async_proxy() {
  if (converge_on_hopper(Stop::kProxyFence)) scheduler.ordering.fence(Scheduler::warp());
}

void init_mbarrier(uint32_t offset, uint32_t arrivals) {
  scheduler.touch(Access::kWrite, offset, 8, 8, nullptr);
  if (mbarriers.size() == kMostMbarriers) scheduler.fault("more mbarriers than can be emulated");
  mbarriers[offset] = {static_cast<uint32_t>(mbarriers.size()), arrivals};
}

void arrive(uint32_t mbarrier, uint32_t expected_bytes) {
  if (!converge_on_hopper(Stop::kArrive)) return;
  Mbarrier& own = mbarrier_at(mbarrier, Access::kRead);
  add_arrivals(own, 1);
  own.missing_bytes += expected_bytes;
  scheduler.ordering.release(Scheduler::warp(), own.gathered);
  end_phase_if_due(own);
}

void arrive_after_copies(uint32_t mbarrier) {
  Mbarrier& own = mbarrier_at(mbarrier, Access::kRead);
  const std::deque<Scheduler::Copy> copies = std::exchange(scheduler.thread().copies, {});
  own.copies.insert(own.copies.end(), copies.begin(), copies.end());
  if (!converge_on_hopper(Stop::kArriveAfterCopies)) return;
  add_arrivals(own, kWarpSize);
  end_phase_if_due(own);
}

// A phase may end before any warp has waited for it, but only those that do may use its copies.
void wait_for_phase(uint32_t mbarrier, uint32_t parity) {
  if (!converge_on_hopper(Stop::kWaitForPhase)) return;
  const Mbarrier& own = mbarrier_at(mbarrier, Access::kRead);
  scheduler.wait_until([&] { return own.phase % 2 != parity; },
                       "a wait for an mbarrier's phase that never ends");
  scheduler.ordering.acquire(Scheduler::warp(), own.passed);
}

void copy_bulk(uint32_t offset, const void* from, uint32_t bytes, uint32_t mbarrier) {
  Mbarrier& own = mbarrier_at(mbarrier, Access::kAsyncRead);
  if (bytes % 16 != 0) scheduler.fault("a bulk copy whose size is no multiple of 16");
  scheduler.touch(Access::kStartCopy, offset, bytes, 16, nullptr);
  own.bulk_copies.push_back(
      {offset, bytes, scheduler.global(from, bytes, 16, /*writes=*/false, nullptr)});
  own.missing_bytes -= bytes;
  end_phase_if_due(own);
}

void copy_box(uint32_t offset, const TensorMap& map, uint32_t column, uint32_t row,
              uint32_t mbarrier) {
  Mbarrier& own = mbarrier_at(mbarrier, Access::kAsyncRead);
  BoxedMatrix matrix;
  std::memcpy(&matrix, &map, sizeof matrix);
  if (matrix.data == nullptr) scheduler.fault("a tensor map that was never encoded");
  if (offset % (matrix.is_swizzled ? 1024 : 128) != 0 || column % 16 != 0) {
    scheduler.fault("a misaligned box");
  }
  for (uint32_t at = 0; at < matrix.box_rows * matrix.box_bytes; at += 16) {
    const uint64_t x = column + at % matrix.box_bytes;
    const uint64_t y = row + at / matrix.box_bytes;
    const uint32_t to = offset + (matrix.is_swizzled ? at ^ (at >> 7U & 7U) << 4U : at);
    const bool exists = y < matrix.rows && x < matrix.row_bytes;
    const auto bytes =
        static_cast<uint32_t>(exists ? std::min<uint64_t>(matrix.row_bytes - x, 16) : 0);
    scheduler.touch(Access::kStartCopy, to, 16, 16, nullptr);
    const std::byte* from =
        exists ? scheduler.global(matrix.data + y * matrix.stride + x, bytes, 16, false, nullptr)
               : nullptr;
    own.bulk_copies.push_back({to, 16, from, bytes});
    own.missing_bytes -= 16;
  }
  end_phase_if_due(own);
}

void pair_barrier() {
  if (scheduler.launch().cluster != 2) scheduler.fault("a pair's instruction without a cluster");
  if (!converge_on_hopper(Stop::kPairBarrier)) return;
  ++paired.barriers[Scheduler::warp()];
  scheduler.pass_barrier(0, scheduler.ordering.warps());
}

void arrive_in_pair(uint32_t mbarrier) {
  note_paired({mbarrier});
  for (int block = 0; block < 2; ++block) arrive(mbarrier, 0);
}

void copy_bulk_to_pair(uint32_t offset, const void* from, uint32_t bytes, uint32_t mbarrier,
                       uint32_t owner) {
  note_paired({offset, reinterpret_cast<uint64_t>(from), bytes, mbarrier, owner});
  copy_bulk(offset, from, bytes, mbarrier);
}

void copy_halves_to_pair(uint32_t offset, const TensorMap& map, uint32_t column, uint32_t row,
                         uint32_t rows, uint32_t mbarrier) {
  note_paired({offset, reinterpret_cast<uint64_t>(&map), column, row, rows, mbarrier});
  copy_box(offset, map, column, row, mbarrier);
  copy_box(offset + 128 * rows, map, column, row + rows, mbarrier);
}

void begin_wgmmas() {
  if (converge_on_hopper(Stop::kBeginWgmmas)) wgmmas[Scheduler::warp()].has_begun = true;
}

void wgmma(const WgmmaLane& lane) {
  lanes[running.thread % kWarpSize] = lane;
  if (!converge_on_hopper(Stop::kWgmma)) return;
  WarpsWgmmas& own = wgmmas[Scheduler::warp()];
  if (!own.has_begun) scheduler.fault("a wgmma without wgmma.fence before it");
  for (const WgmmaLane& other : lanes) {
    if (other.a_descriptor == lane.a_descriptor && other.b_descriptor == lane.b_descriptor)
      continue;
    scheduler.fault("lanes that give wgmma different descriptors");
  }
  touch_operands(lane);
  own.started.push_back({lanes, own.groups});
  ++own.count;
}

void commit_wgmmas() {
  if (converge_on_hopper(Stop::kCommitWgmmas)) ++wgmmas[Scheduler::warp()].groups;
}

void wait_for_wgmmas(uint32_t pending_groups) {
  if (!converge_on_hopper(Stop::kWaitForWgmmas)) return;
  WarpsWgmmas& own = wgmmas[Scheduler::warp()];
  own.has_begun = false;
  for (; !own.started.empty(); own.started.pop_front()) {
    if (own.groups - own.started.front().group <= pending_groups) return;
    multiply(own.started.front().lanes);
  }
}

void begin_hopper_block() {
  paired = {.first_digest = paired.digest,
            .is_second = (running.block_x % 2 == 1) != scheduler.launch().is_reversed};
  mbarriers.clear();
  for (uint32_t warp = 0; warp < (scheduler.ordering.warps() + 3) / 4 * 4; ++warp) {
    WarpsWgmmas& own = wgmmas[warp];
    if (own.count > 0 || own.has_begun) own = {};
  }
}

void end_hopper_block() {
  if (paired.digest != 0 && paired.barriers[0] < 2) {
    scheduler.fault("an end while a pair's other block may still use this one");
  }
  if (scheduler.launch().cluster == 2 && paired.is_second && paired.digest != paired.first_digest) {
    scheduler.fault("blocks of a pair that make different calls");
  }
  for (const auto& [offset, mbarrier] : mbarriers) {
    if (mbarrier.copies.empty() && mbarrier.bulk_copies.empty()) continue;
    scheduler.fault("an asynchronous copy that is never waited for");
  }
  for (uint32_t warp = 0; warp < (scheduler.ordering.warps() + 3) / 4 * 4; ++warp) {
    if (!wgmmas[warp].started.empty()) scheduler.fault("a wgmma that is never waited for");
    if (wgmmas[warp].count == wgmmas[warp / 4 * 4].count) continue;
    scheduler.fault("warps of a warpgroup that do not all reach a wgmma");
  }
}

}  // namespace isoline::emulator
