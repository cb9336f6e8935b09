#pragma once

#include <cstdint>

// All that the kernels ask of a GPU. tests/emulator/simt.h has the same names, so g++ compiles the
// same kernels for the emulator. Kernels therefore touch memory only through these functions, and
// address shared memory by its offset.
#define ISOLINE_DEVICE __device__ __forceinline__
#define ISOLINE_UNROLL _Pragma("unroll")
#define ISOLINE_UNROLL_BY_4 _Pragma("unroll 4")
#define ISOLINE_NO_UNROLL _Pragma("unroll 1")
#define ISOLINE_KERNEL(name, Args, most_threads, ...)           \
  extern "C" __global__ void __launch_bounds__(most_threads, 1) \
      name(const __grid_constant__ Args args) {                 \
    check_shared_memory();                                      \
    __VA_ARGS__(args);                                          \
  }

#include "backends/cuda/kernels/registers.h"
#include "base/dtype.h"

namespace isoline::backends::cuda::kernels {

extern __shared__ __align__(1024) unsigned char shared_memory[];

// On Hopper, the address of shared_memory includes the block's rank in its cluster, which the
// compiler reads from a slow register after every branch. So a constant stands in for it, and a
// block of a cluster adds shared_origin() to its offsets.
#if __CUDA_ARCH__ == 900
ISOLINE_DEVICE uint32_t shared_address(uint32_t offset) { return 1024 + offset; }
ISOLINE_DEVICE uint32_t shared_origin() {
  return static_cast<uint32_t>(__cvta_generic_to_shared(shared_memory)) - shared_address(0);
}
ISOLINE_DEVICE void* shared_pointer(uint32_t offset) {
  return __cvta_shared_to_generic(shared_address(offset));
}
ISOLINE_DEVICE void check_shared_memory() {
  if (shared_origin() << 8U != 0) __trap();
}
#else
ISOLINE_DEVICE uint32_t shared_address(uint32_t offset) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(shared_memory)) + offset;
}
ISOLINE_DEVICE uint32_t shared_origin() { return 0; }
ISOLINE_DEVICE void* shared_pointer(uint32_t offset) { return shared_memory + offset; }
ISOLINE_DEVICE void check_shared_memory() {}
#endif

ISOLINE_DEVICE uint32_t thread_index() { return threadIdx.x; }
ISOLINE_DEVICE uint32_t thread_count() { return blockDim.x; }
ISOLINE_DEVICE uint32_t block_x() { return blockIdx.x; }
ISOLINE_DEVICE uint32_t block_y() { return blockIdx.y; }
ISOLINE_DEVICE uint32_t grid_x() { return gridDim.x; }
ISOLINE_DEVICE uint32_t grid_y() { return gridDim.y; }

// With dependent launch, a kernel starts once every block of the one before it has allowed that.
ISOLINE_DEVICE void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}
// Until this returns, it may only read what no kernel writes. Every thread must call it.
ISOLINE_DEVICE void wait_for_earlier_kernels(bool lets_next_start = true) {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
  if (lets_next_start) let_next_kernel_start();
}

ISOLINE_DEVICE void barrier() { __syncthreads(); }
ISOLINE_DEVICE void warp_barrier() { __syncwarp(); }
// For so many of the block's threads, in whole warps, which may call it from different places.
ISOLINE_DEVICE void barrier_among(uint32_t threads) {
  asm volatile("barrier.sync 1, %0;" ::"r"(threads) : "memory");
}

// Some warps give one of kTurns turns, and others wait for it. `threads` counts both. The barriers'
// numbers are constants, or else a block would take a quarter of all that an SM has.
template <uint32_t kTurns>
ISOLINE_DEVICE void give_turn(uint32_t turn, uint32_t threads) {
  asm volatile("{ .reg .pred p; setp.eq.u32 p, %0, %1; @p bar.arrive %2, %3; }" ::"r"(turn),
               "n"(kTurns - 1), "n"(kTurns + 1), "r"(threads)
               : "memory");
  if constexpr (kTurns > 1) give_turn<kTurns - 1>(turn, threads);
}
template <uint32_t kTurns>
ISOLINE_DEVICE void wait_for_turn(uint32_t turn, uint32_t threads) {
  if constexpr (kTurns > 1) wait_for_turn<kTurns - 1>(turn, threads);
  asm volatile("{ .reg .pred p; setp.eq.u32 p, %0, %1; @p bar.sync %2, %3; }" ::"r"(turn),
               "n"(kTurns - 1), "n"(kTurns + 1), "r"(threads)
               : "memory");
}

// The whole block calls it. The last of `blocks` to do so sees all that the others have written,
// and leaves the counter at zero again.
ISOLINE_DEVICE bool is_last_block(uint32_t* counter, uint32_t blocks) {
  __syncthreads();
  bool is_last = false;
  if (threadIdx.x == 0) {
    uint32_t before;
    asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
                 : "=r"(before)
                 : "l"(counter), "r"(blocks - 1)
                 : "memory");
    is_last = before == blocks - 1;
  }
  return __syncthreads_or(is_last) != 0;
}

// The compiler can see that it is the same in every lane.
ISOLINE_DEVICE uint32_t uniform_warp_index() {
  return __shfl_sync(~0U, threadIdx.x / kWarpSize, 0);
}

// True in one lane of the whole warp. The compiler knows that, and starts its bulk copies sooner.
ISOLINE_DEVICE bool is_elected() {
#if __CUDA_ARCH__ >= 900
  uint32_t elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xFFFFFFFF; selp.u32 %0, 1, 0, p; }"
               : "=r"(elected));
  return elected != 0;
#else
  return threadIdx.x % kWarpSize == 0;
#endif
}

// Keeps the compiler from moving any use of the register past this point.
ISOLINE_DEVICE void pin(uint32_t& x) { asm volatile("" : "+r"(x)); }
ISOLINE_DEVICE void pin(float& x) { asm volatile("" : "+f"(x)); }
ISOLINE_DEVICE void pin(Floats4& c) {
  asm volatile("" : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])::"memory");
}
ISOLINE_DEVICE void pin(Words4& a) {
  asm volatile("" : "+r"(a[0]), "+r"(a[1]), "+r"(a[2]), "+r"(a[3])::"memory");
}

ISOLINE_DEVICE uint32_t shuffle(uint32_t x, uint32_t lane) { return __shfl_sync(~0U, x, lane); }
ISOLINE_DEVICE uint32_t shuffle_xor(uint32_t x, uint32_t mask) {
  return __shfl_xor_sync(~0U, x, mask);
}

ISOLINE_DEVICE bool any_in_warp(bool is_true) { return __any_sync(~0U, is_true) != 0; }
ISOLINE_DEVICE uint32_t largest_in_warp(uint32_t x) { return __reduce_max_sync(~0U, x); }
ISOLINE_DEVICE uint32_t sum_in_warp(uint32_t x) { return __reduce_add_sync(~0U, x); }

template <typename T>
ISOLINE_DEVICE T load(const T* from) {
  return *from;
}
template <typename T>
ISOLINE_DEVICE void store(T* to, T value) {
  *to = value;
}
// A hint to bring 128 bytes into L2. It is harmless even while another kernel writes them.
ISOLINE_DEVICE void prefetch(const void* from) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(from));
}
// The same into L1, for what the earlier kernels have ended writing.
ISOLINE_DEVICE void prefetch_near(const void* from) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(from) : "memory");
}
template <typename T>
ISOLINE_DEVICE T load_shared(uint32_t offset) {
  return *static_cast<const T*>(shared_pointer(offset));
}
template <typename T>
ISOLINE_DEVICE void store_shared(uint32_t offset, T value) {
  *static_cast<T*>(shared_pointer(offset)) = value;
}
// In halves, since a 64-bit atomic here is a loop that retries for as long as others get ahead.
ISOLINE_DEVICE void atomic_add_shared(uint32_t offset, uint64_t value) {
  auto* halves = static_cast<unsigned*>(shared_pointer(offset));
  const uint64_t sum = value + atomicAdd(halves, static_cast<unsigned>(value));
  if (sum >> 32U != 0) atomicAdd(halves + 1, static_cast<unsigned>(sum >> 32U));
}
// Returns what was there before.
ISOLINE_DEVICE uint32_t atomic_increment_shared(uint32_t offset) {
  return atomicAdd(static_cast<unsigned*>(shared_pointer(offset)), 1U);
}

// Starts to write 16 bytes: `bytes` of them from global memory, and then zeros.
ISOLINE_DEVICE void copy_async(uint32_t offset, const void* from, uint32_t bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(offset)),
               "l"(from), "r"(bytes)
               : "memory");
}
// The same through L1, for what many warps read. L2 serves any one line slowly.
ISOLINE_DEVICE void copy_async_cached(uint32_t offset, const void* from, uint32_t bytes) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(offset)),
               "l"(from), "r"(bytes)
               : "memory");
}
ISOLINE_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
// Until no more than the latest kPending of this thread's committed groups are in flight.
template <uint32_t kPending>
ISOLINE_DEVICE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// L2 drops such data first, and keeps the code and small arrays that the next kernels wait for.
ISOLINE_DEVICE uint64_t read_once_policy() {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}
// Like copy_async, with that policy. Only Hopper gets it. Where a shared address has a part in a
// uniform register, ptxas 13.0 makes an illegal instruction of the hint; the mask prevents that.
ISOLINE_DEVICE void copy_async_once(uint32_t offset, const void* from, uint32_t bytes) {
#if __CUDA_ARCH__ == 900
  asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2, %3;" ::"r"(
                   shared_address(offset) & 0xFF'FFFFU),
               "l"(from), "r"(bytes), "l"(read_once_policy())
               : "memory");
#else
  copy_async(offset, from, bytes);
#endif
}
// The same, even before wait_for_earlier_kernels, of what no kernel of this step has written.
ISOLINE_DEVICE void copy_async_settled(uint32_t offset, const void* from, uint32_t bytes) {
  copy_async_once(offset, from, bytes);
}
// Like prefetch, for any multiple of 16 bytes that will be read once. Before sm_90 it does nothing.
ISOLINE_DEVICE void prefetch_once([[maybe_unused]] const void* from,
                                  [[maybe_unused]] uint32_t bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global.L2::cache_hint [%0], %1, %2;" ::"l"(from),
               "r"(bytes), "l"(read_once_policy()));
#endif
}

// Four 8 by 8 matrices of 16-bit elements. Each lane gives the offset of one row.
ISOLINE_DEVICE Words4 load_matrices(uint32_t offset) {
  Words4 r;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
               : "r"(shared_address(offset))
               : "memory");
  return r;
}
ISOLINE_DEVICE Words4 load_matrices_transposed(uint32_t offset) {
  Words4 r;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
               : "r"(shared_address(offset))
               : "memory");
  return r;
}

// The tensor cores: c += a * b, for 16 by 8 sums.
#define ISOLINE_MMA(shape, kind)                                                  \
  asm volatile("mma.sync.aligned." shape                                          \
               " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : kind(c[0]), kind(c[1]), kind(c[2]), kind(c[3])                   \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))

ISOLINE_DEVICE void mma_bf16(Floats4& c, const Words4& a, uint32_t b0, uint32_t b1) {
  ISOLINE_MMA("m16n8k16.row.col.f32.bf16.bf16.f32", "+f");
}
ISOLINE_DEVICE void mma_f16(Floats4& c, const Words4& a, uint32_t b0, uint32_t b1) {
  ISOLINE_MMA("m16n8k16.row.col.f32.f16.f16.f32", "+f");
}
// Unsigned bytes by signed ones, 32 or 16 deep.
ISOLINE_DEVICE void mma_bytes(Words4& c, const Words4& a, uint32_t b0, uint32_t b1) {
  ISOLINE_MMA("m16n8k32.row.col.s32.u8.s8.s32", "+r");
}
ISOLINE_DEVICE void mma_bytes(Words4& c, uint32_t a0, uint32_t a1, uint32_t b) {
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.s32.u8.s8.s32 {%0, %1, %2, %3}, {%4, %5}, {%6}, "
      "{%0, %1, %2, %3};"
      : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])
      : "r"(a0), "r"(a1), "r"(b));
}

// To nearest, ties to even.
ISOLINE_DEVICE uint32_t pack_bf16(float low, float high) {
  uint32_t pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}
ISOLINE_DEVICE uint32_t pack_f16(float low, float high) {
  uint32_t pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}
ISOLINE_DEVICE float widen_f16(uint16_t bits) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
  return x;
}
// Unlike float32 arithmetic here, these two keep subnormals.
ISOLINE_DEVICE uint32_t multiply_f16_pairs(uint32_t a, uint32_t b) {
  uint32_t pair;
  asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(a), "r"(b), "r"(0x8000'8000U));
  return pair;
}
ISOLINE_DEVICE uint32_t multiply_bf16_pairs(uint32_t a, uint32_t b) {
  uint32_t pair;
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(a), "r"(b), "r"(0x8000'8000U));
  return pair;
}
// Byte i of the result is the one of these eight that the low three bits of nibble i name.
ISOLINE_DEVICE uint32_t permute_bytes(uint32_t low, uint32_t high, uint32_t nibbles) {
  return __byte_perm(low, high, nibbles);
}
// Bytes kFirst and kFirst + 2, as signed integers of 16 bits.
template <uint32_t kFirst>
ISOLINE_DEVICE uint32_t extend_signs(uint32_t bytes) {
  uint32_t halves;
  asm("prmt.b32 %0, %1, 0, %2;" : "=r"(halves) : "r"(bytes), "n"(0xA280 + 0x1111 * kFirst));
  return halves;
}

}  // namespace isoline::backends::cuda::kernels

#include "backends/cuda/kernels/simt_hopper.h"
