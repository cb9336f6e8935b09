#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <string>

#include "backends/pjrt/bucket_settings.h"

namespace isoline::backends {

// What the flags say of the device.
struct DeviceOptions {
  enum class Kind : uint8_t { kCpu, kReference, kCuda, kPjrt };
  enum class Numerics : uint8_t { kNative, kPortable };

  Kind kind = Kind::kCpu;
  bool is_automatic = true;            // No device was named.
  std::optional<Numerics> numerics;    // By default, portable only on a CPU.
  std::optional<std::string> gpu_ids;  // With commas between them.

  // For a PJRT plug-in.
  std::string vendor;
  std::optional<std::string> plugin;
  std::optional<std::string> cache;  // Of executables.
  bool trusts_hub = false;           // To supply executables.
  pjrt::BucketSettings buckets;
  std::set<std::string> flags_given;  // The given flags that only a plug-in reads.
};

}  // namespace isoline::backends
