#pragma once

#include <cstdlib>
#include <string>

#include "backends/cuda/tensor_core_model.h"

namespace isoline::emulator {

// The machine that is emulated. docs/gpus.md lists the variables.
struct Machine {
  static std::string text(const char* name) {
    const char* value = std::getenv((std::string("ISOLINE_EMULATED_") + name).c_str());
    return value != nullptr ? value : "";
  }
  static int number(const char* name, int usual) {
    return text(name).empty() ? usual : std::stoi(text(name));
  }

  int architecture_of(int gpu) const { return gpu == 0 ? architecture : later_architecture; }

  backends::cuda::TensorCoreClass cores(int gpu) const {
    auto usual =
        architecture_of(gpu) >= 90 ? backends::cuda::kHopperClass : backends::cuda::kAmpereClass;
    usual.fraction_bits = fraction_bits > 0 ? fraction_bits : usual.fraction_bits;
    return usual;
  }

  backends::cuda::TensorCoreClass wgmma_cores(int gpu) const {
    auto usual = cores(gpu);
    usual.fraction_bits = wgmma_bits > 0 ? wgmma_bits : usual.fraction_bits;
    return usual;
  }

  int gpus = number("GPUS", 1);
  int architecture = number("SM", 90);
  int later_architecture = number("LATER_SM", architecture);
  int fraction_bits = number("FRACTION_BITS", 0);
  int wgmma_bits = number("WGMMA_BITS", 0);
  int cuda_version = number("CUDA", 13000);
  int multiprocessors = number("SMS", 4);
  bool is_idle = number("IDLE", 0) != 0;
  size_t memory = static_cast<size_t>(number("MIB", 4096)) << 20U;
  std::string fault_file = text("FAULT");
  std::string traffic_file = text("TRAFFIC");
  std::string launches_file = text("LAUNCHES");
};

}  // namespace isoline::emulator
