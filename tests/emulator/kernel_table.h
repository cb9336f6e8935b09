#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <string>

namespace isoline::emulator {

// A kernel that g++ has compiled. Defining one enters it in the table.
struct Kernel {
  using Body = void (*)(const void* args);

  Kernel(const char* its_name, size_t its_args_bytes, uint32_t threads, Body its_body)
      : name(its_name), args_bytes(its_args_bytes), most_threads(threads), body(its_body) {
    table()[name] = this;
  }

  static std::map<std::string, const Kernel*>& table() {
    static std::map<std::string, const Kernel*> kernels;
    return kernels;
  }

  const char* name;
  size_t args_bytes;
  uint32_t most_threads;
  Body body;
};

}  // namespace isoline::emulator
