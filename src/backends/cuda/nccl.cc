#include "backends/cuda/nccl.h"

#include <dlfcn.h>

namespace isoline::backends::cuda {
namespace {

// Null if it is not installed.
const NcclCalls* find_nccl() {
  static void* const kLibrary = ::dlopen("libnccl.so.2", RTLD_NOW);
  if (kLibrary == nullptr) return nullptr;
  static const NcclCalls kCalls = [] {
    NcclCalls calls;
#define ISOLINE_BIND(name, type)                                                 \
  calls.name = reinterpret_cast<decltype(calls.name)>(::dlsym(kLibrary, #name)); \
  if (calls.name == nullptr) fail("libnccl.so.2 has no {}; install NCCL 2.7 or later", #name);
    ISOLINE_NCCL_CALLS(ISOLINE_BIND)
#undef ISOLINE_BIND
    return calls;
  }();
  return &kCalls;
}

void check_nccl(int result) {
  if (result == 0) return;
  fail("NCCL has failed: {}; NCCL_DEBUG=WARN says more, and ISOLINE_CUDA_NCCL=0 does without it",
       find_nccl()->ncclGetErrorString(result));
}

}  // namespace

bool Nccl::is_installed() { return find_nccl() != nullptr; }

NcclId Nccl::make_id() {
  NcclId id{};
  check_nccl(find_nccl()->ncclGetUniqueId(&id));
  return id;
}

Nccl::Nccl(const Stream& stream, const NcclId& id, size_t rank, size_t ranks,
           std::function<bool()> has_failed)
    : nccl_(*find_nccl()), stream_(stream), rank_(rank) {
  void* communicator = nullptr;
  stream_.gpu().driver();  // NCCL takes the GPU that is current.
  check_nccl(
      nccl_.ncclCommInitRank(&communicator, static_cast<int>(ranks), id, static_cast<int>(rank)));
  communicator_ = communicator;
  watcher_ = std::jthread([this, has_failed = std::move(has_failed)](const std::stop_token& stop) {
    watch(stop, has_failed);
  });
}

Nccl::~Nccl() {
  watcher_ = {};
  abort();
}

void Nccl::watch(const std::stop_token& stop, const std::function<bool()>& has_failed) {
  constexpr std::chrono::milliseconds kTick{50};
  for (int error = 0; !stop.stop_requested(); std::this_thread::sleep_for(kTick)) {
    nccl_.ncclCommGetAsyncError(communicator_, &error);
    if (error != 0) {
      stream_.report_fault(
          fmt::format("NCCL has failed on rank {}: {}", rank_, nccl_.ncclGetErrorString(error)));
    }
    if (!has_failed()) continue;
    // A call that is still in NCCL after this long is blocked there, and aborting releases it.
    const std::unique_lock lock(in_use_, 4 * kTick);
    return abort();
  }
}

void Nccl::abort() {
  stream_.gpu().driver();
  if (void* communicator = communicator_.exchange(nullptr)) nccl_.ncclCommAbort(communicator);
}

void Nccl::exchange(Range from, Range to, std::span<const size_t> sizes, const std::byte* outbox,
                    std::byte* inbox) {
  constexpr int kBytes = 0;  // ncclInt8
  const std::lock_guard lock(in_use_);
  void* communicator = communicator_;
  if (communicator == nullptr) fail("another rank has failed");
  stream_.gpu().driver();
  check_nccl(nccl_.ncclGroupStart());
  const size_t own = from.contains(rank_) ? sizes[rank_ - from.first] : 0;
  for (size_t peer = to.first; peer < to.end() && own > 0; ++peer) {
    check_nccl(nccl_.ncclSend(outbox, own, kBytes, static_cast<int>(peer), communicator,
                              stream_.handle()));
  }
  for (size_t i = 0; i < from.count && to.contains(rank_); inbox += sizes[i++]) {
    if (sizes[i] == 0) continue;
    check_nccl(nccl_.ncclRecv(inbox, sizes[i], kBytes, static_cast<int>(from.first + i),
                              communicator, stream_.handle()));
  }
  check_nccl(nccl_.ncclGroupEnd());
}

}  // namespace isoline::backends::cuda
