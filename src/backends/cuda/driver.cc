#include "backends/cuda/driver.h"

#include <dlfcn.h>

#include "base/error.h"

namespace isoline::backends::cuda {
namespace {

constexpr const char* kDriverLibrary = "libcuda.so.1";

template <typename Function>
void bind(void* library, const char* name, Function*& function) {
  function = reinterpret_cast<Function*>(::dlsym(library, name));
  if (function == nullptr) fail("{} has no {}; reinstall NVIDIA's driver", kDriverLibrary, name);
}

Driver load_driver() {
  void* library = ::dlopen(kDriverLibrary, RTLD_NOW);
  if (library == nullptr) {
    fail("NVIDIA's driver cannot be loaded ({}); install it, or give the container the GPU",
         ::dlerror());
  }
  decltype(&cuDriverGetVersion) get_version = nullptr;
  bind(library, "cuDriverGetVersion", get_version);
  int version = 0;
  get_version(&version);
  if (version / 1000 < CUDA_VERSION / 1000) {
    fail(
        "NVIDIA's driver is for CUDA {}.{}, and isoline needs CUDA {}; install driver 580 or later",
        version / 1000, version % 1000 / 10, CUDA_VERSION / 1000);
  }

  Driver driver;
  // cuda.h maps some names to versioned symbols, so a name is expanded before it is quoted.
#define ISOLINE_QUOTE(word) #word
#define ISOLINE_BIND(name) bind(library, ISOLINE_QUOTE(name), driver.name);
  ISOLINE_DRIVER_CALLS(ISOLINE_BIND)
#undef ISOLINE_BIND
#undef ISOLINE_QUOTE
  return driver;
}

}  // namespace

const Driver& Driver::get() {
  static const Driver kDriver = load_driver();
  return kDriver;
}

std::string Driver::describe(CUresult result) const {
  const char* text = nullptr;
  cuGetErrorString(result, &text);
  return fmt::format("{} (CUDA error {})", text != nullptr ? text : "unknown error",
                     static_cast<int>(result));
}

}  // namespace isoline::backends::cuda
