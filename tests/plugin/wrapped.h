#pragma once

#include <dlfcn.h>
#include <pjrt_c_api.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>

// The plug-in that WRAPPED_PLUGIN names.
inline const PJRT_Api* wrapped() {
  static const PJRT_Api* const kApi = [] {
    void* library = ::dlopen(std::getenv("WRAPPED_PLUGIN"), RTLD_NOW);
    return reinterpret_cast<const PJRT_Api* (*)()>(::dlsym(library, "GetPjrtApi"))();
  }();
  return kApi;
}

// Its table of functions, for a wrapper to replace some of.
inline PJRT_Api copy_of_wrapped() {
  PJRT_Api api{};
  std::memcpy(&api, wrapped(), std::min(sizeof api, wrapped()->struct_size));
  return api;
}
