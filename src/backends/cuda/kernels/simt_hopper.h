#pragma once

// The part of simt.h that only sm_90a has. Bulk copies and wgmma run asynchronously, and reach
// shared memory by a way of their own, the async proxy.
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#define ISOLINE_ON_HOPPER(...) __VA_ARGS__
#else
#define ISOLINE_ON_HOPPER(...)
#endif

namespace isoline::backends::cuda::kernels {

inline constexpr uint32_t kMbarrierTries = 1U << 26U;  // Then a kernel faults, rather than hang.

// The compiler can see that it is the same in every lane.
ISOLINE_DEVICE uint32_t warpgroup_index() {
  return __shfl_sync(~0U, threadIdx.x / kWarpgroupSize, 0);
}

// A warpgroup sets its threads' number of registers, and takes only what another has given up.
template <uint32_t kCount>
ISOLINE_DEVICE void give_up_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}
template <uint32_t kCount>
ISOLINE_DEVICE void take_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}

// Lets the async proxy see the writes to shared memory that the warp has made or waited for.
ISOLINE_DEVICE void fence_async_proxy() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// An mbarrier's phase ends after so many arrivals, once the bytes that they expect are there.
ISOLINE_DEVICE void init_mbarrier(uint32_t offset, uint32_t arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(offset)),
               "r"(arrivals)
               : "memory");
}
// The whole warp arrives as one.
ISOLINE_DEVICE void arrive(uint32_t mbarrier) {
  __syncwarp();
  if (threadIdx.x % kWarpSize != 0) return;
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(mbarrier))
               : "memory");
}
ISOLINE_DEVICE void arrive_expecting(uint32_t mbarrier, uint32_t bytes) {
  if (threadIdx.x % kWarpSize == 0) {
    asm volatile(
        "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(mbarrier)),
        "r"(bytes)
        : "memory");
  }
  __syncwarp();
}
// Each lane arrives for itself, once its copy_asyncs so far are done. It does not wait for that.
ISOLINE_DEVICE void arrive_after_copies(uint32_t mbarrier) {
  asm volatile(
      "cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(mbarrier))
      : "memory");
}
// Until the latest phase of this parity has ended. The phase before the first counts as odd.
ISOLINE_DEVICE void wait_for_phase(uint32_t mbarrier, uint32_t parity) {
  asm volatile(
      "{ .reg .pred p; .reg .u32 tries; mov.u32 tries, 0;"
      "AGAIN: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @p bra DONE;"
      "add.u32 tries, tries, 1; setp.lt.u32 p, tries, %2; @p bra AGAIN; trap; DONE: }" ::"r"(
          shared_address(mbarrier)),
      "r"(parity), "n"(kMbarrierTries)
      : "memory");
}

// Both addresses and the size are multiples of 16. The mbarrier counts the bytes as they arrive.
ISOLINE_DEVICE void copy_bulk(uint32_t offset, const void* from, uint32_t bytes, uint32_t mbarrier,
                              bool is_read_once = false) {
  uint64_t usual;
  asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(usual));
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
      "[%0], [%1], %2, [%3], %4;" ::"r"(shared_address(offset)),
      "l"(from), "r"(bytes), "r"(shared_address(mbarrier)),
      "l"(is_read_once ? read_once_policy() : usual)
      : "memory");
}

// Copies the box whose first byte is at this column and row. Beyond the matrix it has zeros.
ISOLINE_DEVICE void copy_box(uint32_t offset, const TensorMap& map, uint32_t column, uint32_t row,
                             uint32_t mbarrier) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes "
      "[%0], [%1, {%2, %3}], [%4];" ::"r"(shared_address(offset)),
      "l"(&map), "r"(column), "r"(row), "r"(shared_address(mbarrier))
      : "memory");
}

// A *pair* is a cluster of two blocks. Both make the same calls of the functions below. A copy is
// made only by its `owner`, and reaches the same place and mbarrier in both.
ISOLINE_DEVICE void pair_barrier() {
  asm volatile(
      "fence.mbarrier_init.release.cluster; barrier.cluster.arrive; barrier.cluster.wait;" ::
          : "memory");
}
ISOLINE_DEVICE void arrive_in_pair(uint32_t mbarrier) {
  __syncwarp();
  if (threadIdx.x % kWarpSize >= 2) return;
  asm volatile(
      "{ .reg .b32 at; mapa.shared::cluster.u32 at, %0, %1;"
      "mbarrier.arrive.shared::cluster.b64 _, [at]; }" ::"r"(shared_address(mbarrier)),
      "r"(threadIdx.x % kWarpSize)
      : "memory");
}
ISOLINE_DEVICE void copy_bulk_to_pair(uint32_t offset, const void* from, uint32_t bytes,
                                      uint32_t mbarrier, uint32_t owner) {
  if (owner != blockIdx.x % 2) return;
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster "
      "[%0], [%1], %2, [%3], 3;" ::"r"(shared_address(offset)),
      "l"(from), "r"(bytes), "r"(shared_address(mbarrier))
      : "memory");
}
// Two boxes of so many rows of 128 bytes, one below the other. Each block is the owner of one.
ISOLINE_DEVICE void copy_halves_to_pair(uint32_t offset, const TensorMap& map, uint32_t column,
                                        uint32_t row, uint32_t rows, uint32_t mbarrier) {
  offset += blockIdx.x % 2 * rows * 128;
  row += blockIdx.x % 2 * rows;
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster [%0], [%1, {%2, %3}], [%4], 3;" ::"r"(shared_address(offset)),
      "l"(&map), "r"(column), "r"(row), "r"(shared_address(mbarrier))
      : "memory");
}

// From begin_wgmmas until they have been waited for, their registers must be left alone.
ISOLINE_DEVICE void begin_wgmmas() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
ISOLINE_DEVICE void commit_wgmmas() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}
template <uint32_t kPending>
ISOLINE_DEVICE void wait_for_wgmmas() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// clang-format off
#define ISOLINE_SUMS(k, i) k(c[i][0]), k(c[i][1]), k(c[i][2]), k(c[i][3])
#define ISOLINE_SUMS_16(k, i) \
  ISOLINE_SUMS(k, i), ISOLINE_SUMS(k, i + 1), ISOLINE_SUMS(k, i + 2), ISOLINE_SUMS(k, i + 3)
#define ISOLINE_SUMS_32(k, i) ISOLINE_SUMS_16(k, i), ISOLINE_SUMS_16(k, i + 4)
#define ISOLINE_SUMS_64(k, i) ISOLINE_SUMS_32(k, i), ISOLINE_SUMS_32(k, i + 8)
#define ISOLINE_SUMS_128(k, i) ISOLINE_SUMS_64(k, i), ISOLINE_SUMS_64(k, i + 16)
#define ISOLINE_16 \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define ISOLINE_32 ISOLINE_16 ", " \
  "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define ISOLINE_64 ISOLINE_32 ", " \
  "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, %49, " \
  "%50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define ISOLINE_128 ISOLINE_64 ", " \
  "%64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, %80, %81, " \
  "%82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95, %96, %97, %98, %99, " \
  "%100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111, %112, %113, %114, " \
  "%115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
// For n columns, of which a thread has `sums`. `rest` is the text of the other operands.
#define ISOLINE_WGMMA_OF(types, n, sums, rest, ...)                      \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." types   \
               " {" ISOLINE_##sums "}, " rest ";"                        \
               : ISOLINE_SUMS_##sums("+f", 0) : __VA_ARGS__ : "memory")
#define ISOLINE_WGMMA(n, ...)                                            \
  if constexpr (8 * kOctets == (n) && kType == DType::kBf16) {           \
    ISOLINE_WGMMA_OF("bf16.bf16", n, __VA_ARGS__);                       \
  } else if constexpr (8 * kOctets == (n)) {                             \
    ISOLINE_WGMMA_OF("f16.f16", n, __VA_ARGS__);                         \
  }
#define ISOLINE_WGMMA_BYTES(n, sums, goes_on_at, rest)                             \
  if constexpr (8 * kOctets == (n)) {                                              \
    asm volatile("{ .reg .pred p; setp.ne.u32 p, " goes_on_at ", 0;"               \
                 "wgmma.mma_async.sync.aligned.m64n" #n "k32.s32.u8.s8"            \
                 " {" ISOLINE_##sums "}, " rest ", p; }"                           \
                 : ISOLINE_SUMS_##sums("+r", 0)                                    \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b),             \
                   "r"(uint32_t{goes_on}) : "memory");                             \
  }
// clang-format on

// A warpgroup's c += a * b, 16 deep. Each warp has 16 rows, with the fragments of mma.sync.
// Operands in shared memory are given by descriptors.
template <DType kType, uint32_t kOctets>
ISOLINE_DEVICE void wgmma(Floats4 (&c)[kOctets], uint64_t a, uint64_t b) {
  static_assert(kOctets == 4 || kOctets == 8 || kOctets == 16 || kOctets == 32);
  ISOLINE_WGMMA(32, 16, "%16, %17, 1, 1, 1, 0, 0", "l"(a), "l"(b))
  ISOLINE_WGMMA(64, 32, "%32, %33, 1, 1, 1, 0, 0", "l"(a), "l"(b))
  ISOLINE_WGMMA(128, 64, "%64, %65, 1, 1, 1, 0, 0", "l"(a), "l"(b))
  ISOLINE_WGMMA(256, 128, "%128, %129, 1, 1, 1, 0, 0", "l"(a), "l"(b))
}
// If B is transposed, its rows in memory run along the sums' columns, and not along the depth.
template <DType kType, bool kTransposesB, uint32_t kOctets>
ISOLINE_DEVICE void wgmma(Floats4 (&c)[kOctets], const Words4& a, uint64_t b) {
  static_assert(kOctets == 8 || kOctets == 16);
  ISOLINE_WGMMA(64, 32, "{%32, %33, %34, %35}, %36, 1, 1, 1, %37", "r"(a[0]), "r"(a[1]), "r"(a[2]),
                "r"(a[3]), "l"(b), "n"(int{kTransposesB}))
  ISOLINE_WGMMA(128, 64, "{%64, %65, %66, %67}, %68, 1, 1, 1, %69", "r"(a[0]), "r"(a[1]), "r"(a[2]),
                "r"(a[3]), "l"(b), "n"(int{kTransposesB}))
}
// Unsigned bytes by signed ones, 32 deep. Unless it `goes_on`, the sums start from zero.
template <uint32_t kOctets>
ISOLINE_DEVICE void wgmma_bytes(Words4 (&c)[kOctets], const Words4& a, uint64_t b, bool goes_on) {
  static_assert(kOctets == 8 || kOctets == 16);
  ISOLINE_WGMMA_BYTES(64, 32, "%37", "{%32, %33, %34, %35}, %36")
  ISOLINE_WGMMA_BYTES(128, 64, "%69", "{%64, %65, %66, %67}, %68")
}

}  // namespace isoline::backends::cuda::kernels
