// A stand-in for libnccl.so.2, on top of the emulated driver. A message is a file in a folder that
// the communicator's id names. Unlike NCCL's, a group of transfers is over when ncclGroupEnd
// returns.

#include <atomic>
#include <filesystem>
#include <fstream>
#include <map>
#include <thread>
#include <utility>
#include <vector>

#include "backends/cuda/nccl_calls.h"

namespace {

using isoline::backends::cuda::NcclId;
namespace fs = std::filesystem;

constexpr int kSystemError = 2;
constexpr int kInvalidArgument = 4;
constexpr int kInvalidUsage = 5;

struct Communicator {
  fs::path folder;
  int ranks;
  int rank;
  std::map<std::pair<bool, int>, size_t> counts;
  std::atomic<bool> is_aborted = false;

  fs::path next_file(bool sends, int peer) {
    const size_t count = counts[{sends, peer}]++;
    const auto [from, to] = sends ? std::pair(rank, peer) : std::pair(peer, rank);
    return folder / (std::to_string(from) + "-" + std::to_string(to) + "-" + std::to_string(count));
  }
};

struct Transfer {
  bool sends;
  CUdeviceptr address;
  size_t bytes;
  int peer;
  Communicator* communicator;
  CUstream stream;
};

thread_local std::vector<Transfer> group;
thread_local bool is_in_group = false;

int add(const Transfer& transfer, int type) {
  if (type != 0 || transfer.peer < 0 || transfer.peer >= transfer.communicator->ranks) {
    return kInvalidArgument;
  }
  group.push_back(transfer);
  return is_in_group ? 0 : kInvalidUsage;
}

int send(const Transfer& transfer) {
  if (std::getenv("ISOLINE_EMULATED_LOSS") != nullptr) return 0;
  std::string bytes(transfer.bytes, '\0');
  if (cuMemcpyDtoHAsync(bytes.data(), transfer.address, bytes.size(), transfer.stream) != 0 ||
      cuStreamSynchronize(transfer.stream) != 0) {
    return kSystemError;
  }
  Communicator& own = *transfer.communicator;
  const fs::path unfinished = own.folder / std::to_string(own.rank);
  std::ofstream(unfinished, std::ios::binary) << bytes;
  fs::rename(unfinished, own.next_file(/*sends=*/true, transfer.peer));
  return 0;
}

int receive(const Transfer& transfer) {
  Communicator& own = *transfer.communicator;
  const fs::path file = own.next_file(/*sends=*/false, transfer.peer);
  for (; !fs::exists(file); std::this_thread::sleep_for(std::chrono::microseconds(200))) {
    if (own.is_aborted) return kSystemError;
  }
  if (fs::file_size(file) != transfer.bytes) return kInvalidUsage;
  std::string bytes(transfer.bytes, '\0');
  std::ifstream(file, std::ios::binary).read(bytes.data(), std::ssize(bytes));
  fs::remove(file);
  const CUresult result =
      cuMemcpyHtoDAsync(transfer.address, bytes.data(), bytes.size(), transfer.stream);
  return result == CUDA_SUCCESS ? 0 : kSystemError;
}

}  // namespace

#pragma GCC visibility push(default)
// NOLINTBEGIN(readability-identifier-naming)
extern "C" {

int ncclGetUniqueId(NcclId* id) {
  *id = {};
  (fs::temp_directory_path() / "nccl-XXXXXX").string().copy(id->data(), id->size() - 1);
  return ::mkdtemp(id->data()) != nullptr ? 0 : kSystemError;
}

int ncclCommInitRank(void** made, int ranks, NcclId id, int rank) {
  *made = new Communicator{id.data(), ranks, rank};
  return fs::is_directory(id.data()) ? 0 : kInvalidArgument;
}

// The communicator is never freed, since a transfer may still be looking at it.
int ncclCommAbort(void* communicator) {
  static_cast<Communicator*>(communicator)->is_aborted = true;
  return 0;
}

int ncclCommGetAsyncError(void* /*communicator*/, int* error) { return *error = 0; }

const char* ncclGetErrorString(int /*error*/) { return "the emulated NCCL refused a call"; }

int ncclGroupStart() { return std::exchange(is_in_group, true) ? kInvalidUsage : 0; }

int ncclSend(const void* from, size_t count, int type, int peer, void* communicator,
             CUstream stream) {
  return add({true, reinterpret_cast<CUdeviceptr>(from), count, peer,
              static_cast<Communicator*>(communicator), stream},
             type);
}

int ncclRecv(void* to, size_t count, int type, int peer, void* communicator, CUstream stream) {
  return add({false, reinterpret_cast<CUdeviceptr>(to), count, peer,
              static_cast<Communicator*>(communicator), stream},
             type);
}

int ncclGroupEnd() {
  const std::vector<Transfer> transfers = std::exchange(group, {});
  int result = std::exchange(is_in_group, false) ? 0 : kInvalidUsage;
  for (const Transfer& each : transfers) result = result == 0 && each.sends ? send(each) : result;
  for (const Transfer& each : transfers)
    result = result == 0 && !each.sends ? receive(each) : result;
  return result;
}

#define ISOLINE_CHECK(name, type) static_assert(std::is_same_v<decltype(name), type>);
ISOLINE_NCCL_CALLS(ISOLINE_CHECK)
}
// NOLINTEND(readability-identifier-naming)
#pragma GCC visibility pop
