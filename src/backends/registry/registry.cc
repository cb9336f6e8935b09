#include "backends/registry/registry.h"

#include "backends/cpu/device.h"
#include "backends/pjrt/device.h"
#include "backends/pjrt/device/vendors.h"
#include "backends/reference/backend.h"
#include "base/environment.h"
#include "base/error.h"
#include "base/log.h"

namespace isoline::backends {
namespace {

using Kind = DeviceOptions::Kind;
using pjrt::kVendors;
using pjrt::Vendor;

const Vendor* find_installed(DeviceOptions& options) {
  for (const Vendor& vendor : kVendors) {
    if (!vendor.has_hardware()) continue;
    options.plugin = vendor.find_plugin();
    if (options.plugin) {
      log::info("using {}, through {}; --device cpu would not", vendor.hardware, *options.plugin);
      return &vendor;
    }
    log::warning("this machine has {} but not its plug-in, so THE CPU IS SERVING; {}",
                 vendor.hardware, vendor.how_to_install);
  }
  return nullptr;
}

const Vendor* find_named(DeviceOptions& options) {
  const std::filesystem::path given = options.plugin.value_or("");
  for (const Vendor& vendor : kVendors) {
    const bool is_its_file =
        given.filename() == std::filesystem::path(vendor.libraries[0]).filename();
    if (vendor.name != options.vendor && !is_its_file) continue;
    if (!options.plugin) options.plugin = vendor.find_plugin();
    if (options.plugin) return &vendor;
    fail("--device {} finds no plug-in: {}; or name its file with --pjrt-plugin", vendor.name,
         vendor.how_to_install);
  }
  if (!options.plugin) fail("--device pjrt needs --pjrt-plugin");
  return nullptr;
}

std::optional<std::string> usual_cache() {
  if (const auto folder = environment({"XDG_CACHE_HOME"})) return *folder + "/isoline/programs";
  if (const auto home = environment({"HOME"})) return *home + "/.cache/isoline/programs";
  return std::nullopt;
}

}  // namespace

void find_device(DeviceOptions& options) {
  const Vendor* vendor = nullptr;
  if (options.kind == Kind::kPjrt || (options.is_automatic && options.plugin)) {
    vendor = find_named(options);
  } else if (options.is_automatic) {
    vendor = find_installed(options);
  } else if (options.plugin) {
    fail("--pjrt-plugin does not go with this --device");
  }
  if (!options.plugin) {
    for (const std::string& flag : options.flags_given) {
      log::info("{} has no effect: on the CPU shapes are not fixed, and nothing is compiled", flag);
    }
    if (options.trusts_hub) {
      log::info("--trust-remote-code has no effect: code in a checkpoint is never run");
    }
    return;
  }
  options.kind = Kind::kPjrt;
  if (vendor != nullptr) {
    options.vendor = vendor->name;
    vendor->prepare(*options.plugin);
  }
  if (!options.cache) options.cache = usual_cache();
  if (options.cache == "off") options.cache.reset();
}

std::shared_ptr<Device> make_device(const DeviceOptions& options) {
  switch (options.kind) {
    case Kind::kReference: return reference::make_device();
    case Kind::kPjrt:
      return pjrt::make_device({options.vendor, options.plugin, options.cache, options.buckets});
    default: return cpu::make_device();
  }
}

}  // namespace isoline::backends
