#if defined(__x86_64__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#else
#include <sys/auxv.h>
#endif

#include <string>

#include "backends/cpu/kernels/kernels.h"
#include "base/environment.h"
#include "base/error.h"

namespace isoline::backends::cpu {

// clang-format off
namespace portable { extern const Kernels kKernels; }
namespace avx2 { extern const Kernels kKernels; }
namespace avx512 { extern const Kernels kKernels; }
namespace avx512_vnni { extern const Kernels kKernels; }
namespace avx512_bf16 { extern const Kernels kKernels; }
namespace avx512_amx { extern const Kernels kKernels; }
namespace avx512_amx_bf16 { extern const Kernels kKernels; }
namespace neon { extern const Kernels kKernels; }
namespace neon_dot { extern const Kernels kKernels; }
namespace neon_i8mm { extern const Kernels kKernels; }
// clang-format on

#if defined(__x86_64__)

namespace {

// Not every compiler's __builtin_cpu_supports knows this feature.
bool has_f16c() {
  unsigned unused = 0;
  unsigned features = 0;
  return __get_cpuid(1, &unused, &unused, &features, &unused) != 0 && (features & bit_F16C) != 0;
}

// Linux gives AMX's registers only to a process that asks. It refuses on a CPU without them, before
// release 5.16, and if a thread's signal stack is too small to save them.
bool may_use_amx() {
  constexpr unsigned kAmxInt8AndBf16 = 1U << 25U | 1U << 22U;
  constexpr int kRequestPermission = 0x1023;
  constexpr int kTileData = 18;
  unsigned unused = 0;
  unsigned features = 0;
  return __get_cpuid_count(7, 0, &unused, &unused, &unused, &features) != 0 &&
         (features & kAmxInt8AndBf16) == kAmxInt8AndBf16 &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}

}  // namespace

std::vector<const Kernels*> supported_kernels() {
  std::vector<const Kernels*> sets{&portable::kKernels};
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma") || !has_f16c()) return sets;
  sets.push_back(&avx2::kKernels);
  if (!__builtin_cpu_supports("avx512f") || !__builtin_cpu_supports("avx512bw") ||
      !__builtin_cpu_supports("avx512dq") || !__builtin_cpu_supports("avx512vl")) {
    return sets;
  }
  sets.push_back(&avx512::kKernels);
  if (!__builtin_cpu_supports("avx512vnni")) return sets;
  sets.push_back(&avx512_vnni::kKernels);
  if (__builtin_cpu_supports("avx512bf16") && __builtin_cpu_supports("avx512vbmi")) {
    // Intel's BF16 dot product takes twice as long as the two multiply-adds that it stands for.
    sets.insert(__builtin_cpu_is("intel") ? sets.end() - 1 : sets.end(), &avx512_bf16::kKernels);
  }
  if (may_use_amx()) sets.push_back(&avx512_amx::kKernels);
  return sets;
}

const Kernels* native_kernels() {
  const bool has_all = &select_kernels() == &avx512_amx::kKernels &&
                       __builtin_cpu_supports("avx512bf16") && __builtin_cpu_supports("avx512vbmi");
  return has_all ? &avx512_amx_bf16::kKernels : nullptr;
}

#else

std::vector<const Kernels*> supported_kernels() {
  // NEON is part of every AArch64 processor.
  std::vector<const Kernels*> sets{&portable::kKernels, &neon::kKernels};
  if ((getauxval(AT_HWCAP) & HWCAP_ASIMDDP) == 0) return sets;
  sets.push_back(&neon_dot::kKernels);
  if ((getauxval(AT_HWCAP2) & HWCAP2_I8MM) != 0) sets.push_back(&neon_i8mm::kKernels);
  return sets;
}

const Kernels* native_kernels() { return nullptr; }

#endif

const Kernels& select_kernels() {
  const std::vector<const Kernels*> sets = supported_kernels();
  const std::optional<std::string> wanted = environment({"ISOLINE_ISA"});
  if (!wanted) return *sets.back();
  std::string names;
  for (const Kernels* set : sets) {
    if (*wanted == set->name) return *set;
    names += names.empty() ? set->name : std::string(", ") + set->name;
  }
  fail("ISOLINE_ISA is '{}', but this CPU can run only: {}", *wanted, names);
}

}  // namespace isoline::backends::cpu
