// libisoline-mpi.so, the only code that calls Open MPI. Its handles are pointers.

#define OMPI_SKIP_MPICXX
#include <mpi.h>

#include "collective/mpi/mpi.h"

// Only release 4 has it.
extern "C" __attribute__((weak, visibility("default"))) bool orte_execute_quiet;

namespace isoline::collective {
namespace {

class OpenMpi final : public Mpi {
 public:
  std::optional<Launch> start() const override {
    int threading = 0;
    if (MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &threading) != MPI_SUCCESS ||
        threading != MPI_THREAD_MULTIPLE) {
      return std::nullopt;
    }
    MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN);
    int rank = 0;
    int ranks = 0;
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    return Launch{static_cast<size_t>(rank), static_cast<size_t>(ranks)};
  }

  void finalize() const override { MPI_Finalize(); }

  void give_no_more_advice() const override {
    if (&orte_execute_quiet != nullptr) orte_execute_quiet = true;
  }

  int send(std::span<const std::byte> bytes, size_t rank, int tag,
           Request* request) const override {
    MPI_Request own = nullptr;
    const int code = MPI_Isend(bytes.data(), static_cast<int>(bytes.size()), MPI_BYTE,
                               static_cast<int>(rank), tag, MPI_COMM_WORLD, &own);
    if (request != nullptr) *request = own;
    return code == MPI_SUCCESS && request == nullptr ? MPI_Request_free(&own) : code;
  }

  int probe(int rank, int tag, std::optional<Message>& found) const override {
    int is_there = 0;
    MPI_Message message = nullptr;
    MPI_Status status{};
    const int code = MPI_Improbe(rank == kAnyRank ? MPI_ANY_SOURCE : rank, tag, MPI_COMM_WORLD,
                                 &is_there, &message, &status);
    if (is_there == 0) return code;
    int size = 0;
    MPI_Get_count(&status, MPI_BYTE, &size);
    found = {message, static_cast<size_t>(status.MPI_SOURCE), static_cast<size_t>(size)};
    return code;
  }

  int receive(const Message& message, void* room, Request* request) const override {
    auto* handle = static_cast<MPI_Message>(message.handle);
    const auto size = static_cast<int>(message.bytes);
    if (request == nullptr) return MPI_Mrecv(room, size, MPI_BYTE, &handle, MPI_STATUS_IGNORE);
    MPI_Request own = nullptr;
    const int code = MPI_Imrecv(room, size, MPI_BYTE, &handle, &own);
    *request = own;
    return code;
  }

  int test(Request& request, bool& is_complete) const override {
    auto* own = static_cast<MPI_Request>(request);
    int flag = 0;
    const int code = MPI_Test(&own, &flag, MPI_STATUS_IGNORE);
    request = own;
    is_complete = flag != 0;
    return code;
  }
};

}  // namespace
}  // namespace isoline::collective

ISOLINE_MODULE(isoline::collective::Mpi, isoline::collective::OpenMpi)
