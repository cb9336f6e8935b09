#pragma once

#include <cstddef>
#include <filesystem>
#include <optional>

namespace isoline {

// What the process's control groups (v1 or v2) and all their ancestors allow.
struct ContainerLimits {
  std::optional<double> cpus;
  std::optional<size_t> free_memory;  // The limit, less what is in use and cannot be reclaimed.
  std::optional<size_t> memory;
};

// `root` is where /proc and /sys are found.
ContainerLimits container_limits(const std::filesystem::path& root = "/");

// Physical cores in the affinity mask, capped by the container's CPU quota.
size_t usable_cores();

// Bytes that this process can still take without swapping or being killed.
size_t available_memory();

// Bytes that it can still take before it holds this share of the machine's or container's memory.
size_t memory_left_in_share(double share);

}  // namespace isoline
