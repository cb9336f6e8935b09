#pragma once

#include <array>
#include <filesystem>
#include <optional>
#include <string_view>

namespace isoline::backends::pjrt {

// A maker of accelerators, whose plug-in comes in a Python package.
struct Vendor {
  std::string_view name;  // As --device has it.
  const char* hardware;
  const char* device_file;
  std::array<const char*, 2> libraries;  // Within a folder of packages.
  const char* how_to_install;

  bool has_hardware() const;
  // In the active Python environment, those on the PATH, and the system's.
  std::optional<std::filesystem::path> find_plugin() const;
  // Sets the variables that the plug-in needs, where the user has not.
  void prepare(const std::filesystem::path& plugin) const;
};

// Neuron's runtime gives the first process on a host every core that it can see. This narrows them
// for one of the `processes` that a launcher has put there, or for a lone one with this many ranks.
// Call it before the plug-in is loaded.
void reserve_neuron_cores(size_t process, size_t processes, size_t ranks);

inline constexpr std::array kVendors{
    Vendor{"neuron",
           "an AWS Neuron device",
           "/dev/neuron0",
           {"libneuronxla/libneuronpjrt.so"},
           "install libneuronxla 3 or later and neuronx-cc with pip, and aws-neuronx-runtime-lib "
           "and aws-neuronx-collectives, all from AWS's Neuron repositories"},
    Vendor{
        "cuda",
        "an NVIDIA GPU",
        "/dev/nvidiactl",
        {"jax_plugins/xla_cuda13/xla_cuda_plugin.so", "jax_plugins/xla_cuda12/xla_cuda_plugin.so"},
        "run: pip install 'jax[cuda13]'"},
};

}  // namespace isoline::backends::pjrt
