#include "engine/loading/device_choice.h"

#include "backends/pjrt/device/vendors.h"
#include "base/environment.h"
#include "base/error.h"
#include "base/log.h"

namespace isoline::engine {
namespace {

using backends::pjrt::kVendors;
using backends::pjrt::Vendor;

const Vendor* find_installed(AcceleratorOptions& accelerator) {
  for (const Vendor& vendor : kVendors) {
    if (!vendor.has_hardware()) continue;
    accelerator.plugin = vendor.find_plugin();
    if (accelerator.plugin) {
      log::info("using {}, through {}; --device cpu would not", vendor.hardware,
                *accelerator.plugin);
      return &vendor;
    }
    log::warning("this machine has {} but not its plug-in, so THE CPU IS SERVING; {}",
                 vendor.hardware, vendor.how_to_install);
  }
  return nullptr;
}

const Vendor* find_named(AcceleratorOptions& accelerator) {
  const std::filesystem::path given = accelerator.plugin.value_or("");
  for (const Vendor& vendor : kVendors) {
    const bool is_its_file =
        given.filename() == std::filesystem::path(vendor.libraries[0]).filename();
    if (vendor.name != accelerator.vendor && !is_its_file) continue;
    if (!accelerator.plugin) accelerator.plugin = vendor.find_plugin();
    if (accelerator.plugin) return &vendor;
    fail("--device {} finds no plug-in: {}; or name its file with --pjrt-plugin", vendor.name,
         vendor.how_to_install);
  }
  if (!accelerator.plugin) fail("--device pjrt needs --pjrt-plugin");
  return nullptr;
}

std::optional<std::string> usual_cache() {
  if (const auto folder = environment({"XDG_CACHE_HOME"})) return *folder + "/isoline/programs";
  if (const auto home = environment({"HOME"})) return *home + "/.cache/isoline/programs";
  return std::nullopt;
}

}  // namespace

void choose_device(Options& options) {
  AcceleratorOptions& accelerator = options.accelerator;
  const Vendor* vendor = nullptr;
  if (options.device == Device::kPjrt || (accelerator.is_automatic && accelerator.plugin)) {
    vendor = find_named(accelerator);
  } else if (accelerator.is_automatic) {
    vendor = find_installed(accelerator);
  } else if (accelerator.plugin) {
    fail("--pjrt-plugin does not go with this --device");
  }
  if (!accelerator.plugin) {
    for (const std::string& flag : accelerator.flags_given) {
      log::info("{} has no effect: on the CPU shapes are not fixed, and nothing is compiled", flag);
    }
    if (accelerator.trusts_hub) {
      log::info("--trust-remote-code has no effect: code in a checkpoint is never run");
    }
    return;
  }
  options.device = Device::kPjrt;
  if (vendor != nullptr) {
    accelerator.vendor = vendor->name;
    vendor->prepare(*accelerator.plugin);
  }
  if (!accelerator.cache) accelerator.cache = usual_cache();
  if (accelerator.cache == "off") accelerator.cache.reset();
  if (options.activation_bits) {
    log::info("--activation-bits has no effect: an accelerator multiplies in floats");
  }
}

}  // namespace isoline::engine
