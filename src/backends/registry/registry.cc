#include "backends/registry/registry.h"

#include <dlfcn.h>
#include <fmt/format.h>

#include "backends/cpu/device.h"
#include "backends/pjrt/device.h"
#include "backends/pjrt/device/vendors.h"
#include "backends/reference/backend.h"
#include "base/environment.h"
#include "base/error.h"
#include "base/log.h"
#include "base/strings.h"

#ifdef ISOLINE_HAS_CUDA
#include "backends/cuda/device.h"
#endif

namespace isoline::backends {
namespace {

using Kind = DeviceOptions::Kind;
using Numerics = DeviceOptions::Numerics;

void find_installed_plugin(DeviceOptions& options) {
  if (options.numerics == Numerics::kPortable || !pjrt::has_neuron_device()) return;
  options.plugin = pjrt::find_neuron_plugin();
  if (options.plugin) {
    log::info("using an AWS Neuron device, through {}; --device cpu would not", *options.plugin);
  } else {
    log::warning(
        "this machine has an AWS Neuron device but not its plug-in, so THE CPU IS SERVING; {}",
        pjrt::kHowToInstallNeuron);
  }
}

void find_named_plugin(DeviceOptions& options) {
  if (options.vendor != "neuron") fail("--device pjrt needs --pjrt-plugin");
  options.plugin = pjrt::find_neuron_plugin();
  if (options.plugin) return;
  fail("--device neuron finds no plug-in: {}; or name its file with --pjrt-plugin",
       pjrt::kHowToInstallNeuron);
}

// As in vLLM, the ids count among the GPUs that CUDA_VISIBLE_DEVICES leaves, if it is set.
void narrow_visible_gpus(const std::string& ids) {
  constexpr const char* kVisible = "CUDA_VISIBLE_DEVICES";
  const std::optional<std::string> listed = environment({kVisible});
  std::vector<std::string_view> chosen = split(ids, ", ");
  for (std::string_view& id : chosen) {
    const std::optional<size_t> index = parse_number<size_t>(id);
    if (!listed || !index) continue;
    const std::vector<std::string_view> visible = split(*listed, ", ");
    if (*index >= visible.size()) fail("--device-ids has {}, but {} is {}", id, kVisible, *listed);
    id = visible[*index];
  }
  ::setenv(kVisible, fmt::format("{}", fmt::join(chosen, ",")).c_str(), 1);
}

std::shared_ptr<Device> make_cuda_device([[maybe_unused]] const DeviceOptions& options) {
#ifdef ISOLINE_HAS_CUDA
  return cuda::make_device(options.numerics == Numerics::kPortable);
#else
  fail(
      "this build of isoline has no CUDA kernels; run scripts/build on a machine that has nvcc 13 "
      "or NVIDIA's driver, or install the wheel or the Debian package");
#endif
}

std::optional<std::string> usual_cache() {
  if (const auto folder = environment({"XDG_CACHE_HOME"})) return *folder + "/isoline/programs";
  if (const auto home = environment({"HOME"})) return *home + "/.cache/isoline/programs";
  return std::nullopt;
}

}  // namespace

void find_device(DeviceOptions& options) {
  if (const auto ids = std::exchange(options.gpu_ids, std::nullopt)) narrow_visible_gpus(*ids);
  if (!options.plugin) {
    if (options.kind == Kind::kPjrt) find_named_plugin(options);
    if (options.is_automatic) find_installed_plugin(options);
  } else if (options.kind != Kind::kPjrt && !options.is_automatic) {
    fail("--pjrt-plugin does not go with --device {}; use --device pjrt", options.vendor);
  }
  if (!options.plugin) {
    for (const std::string& flag : options.flags_given) {
      log::info("{} has no effect: only a PJRT plug-in compiles fixed shapes", flag);
    }
    if (options.trusts_hub) {
      log::info("--trust-remote-code has no effect: code in a checkpoint is never run");
    }
    return;
  }
  if (options.numerics == Numerics::kPortable) {
    fail("--numerics portable does not go with a PJRT plug-in, whose compiler orders the sums");
  }
  options.kind = Kind::kPjrt;
  if (const auto vendor = pjrt::vendor_of(*options.plugin); !vendor.empty())
    options.vendor = vendor;
  pjrt::prepare_plugin(options.vendor, *options.plugin);
  if (!options.cache) options.cache = usual_cache();
  if (options.cache == "off") options.cache.reset();
}

bool has_cuda_driver() { return ::dlopen("libcuda.so.1", RTLD_NOW) != nullptr; }

std::shared_ptr<Device> make_device(const DeviceOptions& options) {
  switch (options.kind) {
    case Kind::kCuda: return make_cuda_device(options);
    case Kind::kReference: return reference::make_device();
    case Kind::kPjrt:
      return pjrt::make_device({options.vendor, options.plugin, options.cache, options.buckets});
    default: return cpu::make_device(options.numerics == Numerics::kNative);
  }
}

}  // namespace isoline::backends
