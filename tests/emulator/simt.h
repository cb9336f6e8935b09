#pragma once

#include <cstdint>
#include <cstring>

#include "backends/cuda/kernels/registers.h"
#include "emulator/block.h"
#include "emulator/hopper.h"
#include "emulator/kernel_table.h"

// The names of simt.h and simt_hopper.h in src/backends/cuda/kernels, for the host.
#define ISOLINE_ON_HOPPER(...) __VA_ARGS__
#define ISOLINE_DEVICE inline
#define ISOLINE_UNROLL
#define ISOLINE_UNROLL_BY_4
#define ISOLINE_NO_UNROLL
#define ISOLINE_KERNEL(name, Args, most_threads, ...)     \
  inline const ::isoline::emulator::Kernel name##_kernel( \
      #name, sizeof(Args), most_threads,                  \
      [](const void* args) { __VA_ARGS__(*static_cast<const Args*>(args)); });

namespace isoline::backends::cuda::kernels {

inline uint32_t thread_index() { return emulator::running.thread; }
inline uint32_t thread_count() { return emulator::running.threads; }
inline uint32_t block_x() { return emulator::running.block_x; }
inline uint32_t block_y() { return emulator::running.block_y; }
inline uint32_t grid_x() { return emulator::running.grid_x; }
inline uint32_t grid_y() { return emulator::running.grid_y; }

using emulator::barrier;
using emulator::barrier_among;
using emulator::is_last_block;
using emulator::prefetch;
using emulator::warp_barrier;
template <uint32_t kTurns>
void give_turn(uint32_t turn, uint32_t threads) {
  if (turn < kTurns) emulator::give_turn(turn, threads);
}
template <uint32_t kTurns>
void wait_for_turn(uint32_t turn, uint32_t threads) {
  if (turn < kTurns) emulator::wait_for_turn(turn, threads);
}
inline void let_next_kernel_start() {}
inline void wait_for_earlier_kernels(bool /*lets_next_start*/ = true) {
  emulator::wait_for_earlier_kernels();
}
inline void prefetch_once(const void* from, uint32_t bytes) {
  emulator::prefetch_bulk(from, bytes);
}
inline void prefetch_near(const void* from) { emulator::read_global(from, 4, 4); }
inline uint32_t uniform_warp_index() { return thread_index() / kWarpSize; }
inline bool is_elected() { return thread_index() % kWarpSize == 0; }
inline uint32_t shuffle(uint32_t x, uint32_t lane) {
  return emulator::warp_op(emulator::WarpOp::kShuffle,
                           {.a{x, lane ^ thread_index() % kWarpSize}})[0];
}
inline uint32_t shuffle_xor(uint32_t x, uint32_t mask) {
  return emulator::warp_op(emulator::WarpOp::kShuffle, {.a{x, mask}})[0];
}

inline uint32_t largest_in_warp(uint32_t x) {
  return emulator::warp_op(emulator::WarpOp::kReduce, {.a{x}})[0];
}
inline bool any_in_warp(bool is_true) { return largest_in_warp(is_true ? 1 : 0) != 0; }
inline uint32_t sum_in_warp(uint32_t x) {
  return emulator::warp_op(emulator::WarpOp::kReduce, {.a{x}})[1];
}

template <typename T>
T load(const T* from) {
  T value;
  std::memcpy(&value, emulator::read_global(from, sizeof value, alignof(T)), sizeof value);
  return value;
}
template <typename T>
void store(T* to, T value) {
  std::memcpy(emulator::write_global(to, sizeof value, alignof(T)), &value, sizeof value);
}
template <typename T>
T load_shared(uint32_t offset) {
  T value;
  std::memcpy(&value, emulator::read_shared(offset, sizeof value, alignof(T)), sizeof value);
  return value;
}
template <typename T>
void store_shared(uint32_t offset, T value) {
  std::memcpy(emulator::write_shared(offset, sizeof value, alignof(T)), &value, sizeof value);
}
inline void atomic_add_shared(uint32_t offset, uint64_t value) {
  *reinterpret_cast<uint64_t*>(emulator::update_shared(offset, 8)) += value;
}
inline uint32_t atomic_increment_shared(uint32_t offset) {
  return (*reinterpret_cast<uint32_t*>(emulator::update_shared(offset, 4)))++;
}

inline uint32_t shared_address(uint32_t offset) { return emulator::kFirstSharedAddress + offset; }

inline uint32_t shared_origin() { return 0; }

using emulator::commit_copies;
using emulator::copy_async;
using emulator::copy_async_settled;
// NOLINTBEGIN(readability-identifier-naming)
inline constexpr auto& copy_async_cached = copy_async;
inline constexpr auto& copy_async_once = copy_async;
// NOLINTEND(readability-identifier-naming)
template <uint32_t kPending>
void wait_for_copies() {
  emulator::wait_for_copies(kPending);
}

inline Words4 load_matrices(uint32_t offset) {
  return emulator::warp_op(emulator::WarpOp::kLoadMatrices, {load_shared<Words4>(offset)});
}
inline Words4 load_matrices_transposed(uint32_t offset) {
  return emulator::warp_op(emulator::WarpOp::kLoadTransposed, {load_shared<Words4>(offset)});
}

inline void mma_bf16(Floats4& c, const Words4& a, uint32_t b0, uint32_t b1) {
  c = std::bit_cast<Floats4>(
      emulator::warp_op(emulator::WarpOp::kMmaBf16, {a, std::bit_cast<Words4>(c), {b0, b1}}));
}
inline void mma_f16(Floats4& c, const Words4& a, uint32_t b0, uint32_t b1) {
  c = std::bit_cast<Floats4>(
      emulator::warp_op(emulator::WarpOp::kMmaF16, {a, std::bit_cast<Words4>(c), {b0, b1}}));
}
inline void mma_bytes(Words4& c, const Words4& a, uint32_t b0, uint32_t b1) {
  c = emulator::warp_op(emulator::WarpOp::kMmaBytes, {a, c, {b0, b1}});
}
// Its fragments are the first halves of the deeper instruction's.
inline void mma_bytes(Words4& c, uint32_t a0, uint32_t a1, uint32_t b) {
  mma_bytes(c, Words4{a0, a1, 0, 0}, b, 0);
}

inline uint32_t pack_bf16(float low, float high) {
  return static_cast<uint32_t>(to_bf16(high)) << 16U | static_cast<uint32_t>(to_bf16(low));
}
inline uint32_t pack_f16(float low, float high) {
  return static_cast<uint32_t>(to_f16(high)) << 16U | static_cast<uint32_t>(to_f16(low));
}
inline float widen_f16(uint16_t bits) { return to_float(static_cast<F16>(bits)); }

inline uint32_t multiply_f16_pairs(uint32_t a, uint32_t b) {
  const auto product = [&](uint32_t shift) {
    return widen_f16(static_cast<uint16_t>(a >> shift)) *
           widen_f16(static_cast<uint16_t>(b >> shift));
  };
  return pack_f16(product(0), product(16));
}
inline uint32_t multiply_bf16_pairs(uint32_t a, uint32_t b) {
  const auto product = [&](uint32_t shift) {
    return static_cast<float>(model::decode(a >> shift & 0xFFFFU, 8, 7).value *
                              model::decode(b >> shift & 0xFFFFU, 8, 7).value);
  };
  return pack_bf16(product(0), product(16));
}

inline uint32_t permute_bytes(uint32_t low, uint32_t high, uint32_t nibbles) {
  const uint64_t bytes = uint64_t{high} << 32U | low;
  uint32_t result = 0;
  for (uint32_t i = 0; i < 4; ++i) {
    result |= static_cast<uint32_t>(bytes >> (8 * (nibbles >> (4 * i) & 7U)) & 0xFFU) << (8 * i);
  }
  return result;
}
template <uint32_t kFirst>
uint32_t extend_signs(uint32_t bytes) {
  const uint32_t own = bytes >> (8 * kFirst) & 0x00FF'00FFU;
  return own | (own & 0x0080'0080U) * 0x1FEU;
}

inline uint32_t warpgroup_index() { return thread_index() / kWarpgroupSize; }
template <uint32_t kCount>
void give_up_registers() {}
template <uint32_t kCount>
void take_registers() {}

using emulator::arrive_after_copies;
inline void copy_bulk(uint32_t offset, const void* from, uint32_t bytes, uint32_t mbarrier,
                      bool /*is_read_once*/ = false) {
  emulator::copy_bulk(offset, from, bytes, mbarrier);
}
using emulator::arrive_in_pair;
using emulator::copy_box;
using emulator::copy_bulk_to_pair;
using emulator::copy_halves_to_pair;
using emulator::fence_async_proxy;
using emulator::init_mbarrier;
using emulator::pair_barrier;
using emulator::wait_for_phase;
inline void arrive(uint32_t mbarrier) { emulator::arrive(mbarrier, 0); }
inline void arrive_expecting(uint32_t mbarrier, uint32_t bytes) {
  emulator::arrive(mbarrier, bytes);
}

using emulator::begin_wgmmas;
using emulator::commit_wgmmas;
template <uint32_t kPending>
void wait_for_wgmmas() {
  emulator::wait_for_wgmmas(kPending);
}
inline void pin(uint32_t& /*x*/) {}
inline void pin(float& /*x*/) {}
inline void pin(Floats4& /*c*/) {}
inline void pin(Words4& /*a*/) {}

template <DType kType, uint32_t kOctets>
void wgmma(Floats4 (&c)[kOctets], uint64_t a, uint64_t b) {
  emulator::wgmma({kType, kOctets, c, nullptr, a, b, false});
}
template <DType kType, bool kTransposesB, uint32_t kOctets>
void wgmma(Floats4 (&c)[kOctets], const Words4& a, uint64_t b) {
  emulator::wgmma({kType, kOctets, c, &a, 0, b, kTransposesB});
}
template <uint32_t kOctets>
void wgmma_bytes(Words4 (&c)[kOctets], const Words4& a, uint64_t b, bool goes_on) {
  emulator::wgmma({std::nullopt, kOctets, c, &a, 0, b, false, goes_on});
}

}  // namespace isoline::backends::cuda::kernels
