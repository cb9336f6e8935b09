#pragma once

#include <cuda.h>

#include <array>
#include <type_traits>

// The part of NCCL's interface that isoline uses, so that building needs no NCCL. Its enumerations
// are ints here, and a communicator is a plain pointer.
namespace isoline::backends::cuda {

using NcclId = std::array<char, 128>;

#define ISOLINE_NCCL_CALLS(X)                                                \
  X(ncclGetUniqueId, int(NcclId * id))                                       \
  X(ncclCommInitRank, int(void** made, int ranks, NcclId id, int rank))      \
  X(ncclCommAbort, int(void* communicator))                                  \
  X(ncclCommGetAsyncError, int(void* communicator, int* error))              \
  X(ncclGetErrorString, const char*(int error))                              \
  X(ncclGroupStart, int())                                                   \
  X(ncclGroupEnd, int())                                                     \
  X(ncclSend, int(const void*, size_t, int type, int peer, void*, CUstream)) \
  X(ncclRecv, int(void*, size_t, int type, int peer, void*, CUstream))

struct NcclCalls {
#define ISOLINE_DECLARE(name, type) \
  std::add_pointer_t<type> name = nullptr;  // NOLINT(bugprone-macro-parentheses)
  ISOLINE_NCCL_CALLS(ISOLINE_DECLARE)
#undef ISOLINE_DECLARE
};

}  // namespace isoline::backends::cuda
