#pragma once

#include "backends/interface/device.h"
#include "backends/registry/device_options.h"

// The one place that knows every backend.
namespace isoline::backends {

// Settles which kind of device is meant, and for a plug-in which file, and sets the variables that
// it needs. Fails with what to install. Call it before any thread starts.
void find_device(DeviceOptions& options);

// Whether this machine has NVIDIA's driver. It may still have no GPU that can serve.
bool has_cuda_driver();

// It is cheap, and not yet open.
std::shared_ptr<Device> make_device(const DeviceOptions& options);

}  // namespace isoline::backends
