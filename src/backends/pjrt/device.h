#pragma once

#include "backends/interface/device.h"
#include "backends/pjrt/bucket_settings.h"

namespace isoline::backends::pjrt {

struct PluginSettings {
  std::string vendor;
  std::optional<std::string> plugin;  // Needed only to open the device.
  std::optional<std::string> cache;   // Of executables.
  BucketSettings buckets;
};

std::shared_ptr<Device> make_device(PluginSettings settings);

}  // namespace isoline::backends::pjrt
