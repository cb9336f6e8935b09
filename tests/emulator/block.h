#pragma once

#include <optional>
#include <string>

#include "emulator/kernel_table.h"
#include "emulator/traffic.h"
#include "emulator/warp_ops.h"

// Runs a kernel one block at a time, with a fiber for each thread. One launch runs at a time.
namespace isoline::emulator {

struct Launch {
  const Kernel* kernel;
  uint32_t grid_x = 1;
  uint32_t grid_y = 1;
  uint32_t threads = kWarpSize;
  uint32_t shared_bytes = 0;
  uint32_t cluster = 1;
  const void* args = nullptr;
  backends::cuda::TensorCoreClass cores = backends::cuda::kHopperClass;
  backends::cuda::TensorCoreClass wgmma_cores = backends::cuda::kHopperClass;
  bool is_on_hopper = true;
  int gpu = 0;
  bool starts_early = false;  // By dependent launch.
  // Blocks and warps then run last to first, which shows a result that depends on their order.
  bool is_reversed = false;
  uint64_t unordered = 0;      // Bit i says that the launch i + 1 before it may still be running.
  Traffic* traffic = nullptr;  // Counting it is slow.
};

// Says what the kernel did wrong, if anything.
std::optional<std::string> run(const Launch& launch);

// The rest is for the running thread of a kernel. Whatever is wrong ends the launch.
struct Running {
  uint32_t thread;
  uint32_t threads;
  uint32_t block_x;
  uint32_t block_y;
  uint32_t grid_x;
  uint32_t grid_y;
};
inline Running running;

void wait_for_earlier_kernels();
void barrier();
void warp_barrier();
void barrier_among(uint32_t threads);
void give_turn(uint32_t turn, uint32_t threads);
void wait_for_turn(uint32_t turn, uint32_t threads);
bool is_last_block(uint32_t* counter, uint32_t blocks);
Words4 warp_op(WarpOp op, const LaneInput& input);

const std::byte* read_global(const void* address, uint32_t bytes, uint32_t alignment);
std::byte* write_global(const void* address, uint32_t bytes, uint32_t alignment);
void prefetch(const void* address);
void prefetch_bulk(const void* address, uint32_t bytes);
const std::byte* read_shared(uint32_t offset, uint32_t bytes, uint32_t alignment);
std::byte* write_shared(uint32_t offset, uint32_t bytes, uint32_t alignment);
std::byte* update_shared(uint32_t offset, uint32_t bytes);  // Atomically.

// A copy arrives as late as it may: when its thread waits for it.
void copy_async(uint32_t offset, const void* from, uint32_t bytes);
void copy_async_settled(uint32_t offset, const void* from, uint32_t bytes);
void commit_copies();
void wait_for_copies(uint32_t pending_groups);

}  // namespace isoline::emulator
