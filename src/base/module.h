#pragma once

#include <dlfcn.h>

#include "base/error.h"

// A module is a small shared library of isoline's own that links a large one, such as FFmpeg. It is
// loaded on first use, so the program starts without either. It shares no state with the program.

// Makes a module's one entry point.
#define ISOLINE_MODULE(Interface, Implementation)                                  \
  extern "C" __attribute__((visibility("default"))) const void* isoline_module() { \
    static const Implementation kInstance;                                         \
    return static_cast<const Interface*>(&kInstance);                              \
  }

namespace isoline {

// The program's run path leads to `file`. Throws a Refusal that starts with `need`.
template <typename Interface, typename Refusal>
const Interface& load_module(const char* file, int scope, std::string_view need) {
  void* module = ::dlopen(file, RTLD_NOW | scope);
  if (module == nullptr) throw Refusal(fmt::format("{}: {}", need, ::dlerror()));
  const auto entry = reinterpret_cast<const void* (*)()>(::dlsym(module, "isoline_module"));
  return *static_cast<const Interface*>(entry());
}

}  // namespace isoline
