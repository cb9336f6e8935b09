#pragma once

#include <filesystem>
#include <optional>
#include <string_view>

namespace isoline::backends::pjrt {

inline constexpr const char* kHowToInstallNeuron =
    "install libneuronxla 3 or later and neuronx-cc with pip, and aws-neuronx-runtime-lib and "
    "aws-neuronx-collectives, all from AWS's Neuron repositories";

bool has_neuron_device();
// In the active Python environment, those on the PATH, and the system's.
std::optional<std::filesystem::path> find_neuron_plugin();

// "neuron" or "cuda", if the file has the name of that vendor's plug-in, and else empty.
std::string_view vendor_of(const std::filesystem::path& plugin);
// Sets the variables that the vendor's plug-in needs, where the user has not.
void prepare_plugin(std::string_view vendor, const std::filesystem::path& plugin);

// Neuron's runtime gives the first process on a host every core that it can see. This narrows them
// for one of the `processes` that a launcher has put there, or for a lone one with this many ranks.
// Call it before the plug-in is loaded.
void reserve_neuron_cores(size_t process, size_t processes, size_t ranks);

}  // namespace isoline::backends::pjrt
