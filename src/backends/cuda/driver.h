#pragma once

#include <cuda.h>

#include <string>

namespace isoline::backends::cuda {

// clang-format off
#define ISOLINE_DRIVER_CALLS(X)                                                                  \
  X(cuInit) X(cuGetErrorString) X(cuDeviceGet) X(cuDeviceGetName) X(cuDeviceGetAttribute)        \
  X(cuDevicePrimaryCtxRetain) X(cuCtxSetCurrent) X(cuModuleLoadData) X(cuModuleGetFunction)      \
  X(cuFuncSetAttribute) X(cuMemGetInfo) X(cuMemAlloc) X(cuMemFree) X(cuMemAllocHost)             \
  X(cuMemFreeHost) X(cuMemcpyHtoDAsync) X(cuMemcpyDtoHAsync) X(cuMemcpyPeerAsync)                \
  X(cuStreamCreate) X(cuStreamDestroy) X(cuStreamSynchronize) X(cuEventCreate) X(cuEventDestroy) \
  X(cuEventRecord) X(cuEventSynchronize) X(cuLaunchKernelEx) X(cuStreamBeginCapture)             \
  X(cuStreamEndCapture) X(cuGraphInstantiateWithFlags) X(cuGraphDestroy) X(cuGraphExecDestroy)   \
  X(cuGraphLaunch) X(cuDeviceGetCount) X(cuCtxEnablePeerAccess) X(cuStreamWaitEvent)             \
  X(cuTensorMapEncodeTiled)
// clang-format on

// NVIDIA's driver, loaded when first needed so that the program starts without one.
struct Driver {
  // Fails, with the way out, if there is none or it is too old.
  static const Driver& get();

  std::string describe(CUresult result) const;

#define ISOLINE_DECLARE(name) \
  decltype(&::name) name = nullptr;  // NOLINT(bugprone-macro-parentheses)
  ISOLINE_DRIVER_CALLS(ISOLINE_DECLARE)
#undef ISOLINE_DECLARE
};

}  // namespace isoline::backends::cuda
