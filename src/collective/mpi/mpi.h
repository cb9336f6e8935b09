#pragma once

#include <optional>
#include <span>

#include "base/module.h"
#include "collective/world.h"

namespace isoline::collective {

// What libisoline-mpi.so provides: messages of bytes between the ranks of MPI_COMM_WORLD. An int
// that is returned is MPI's error code, or 0.
class Mpi {
 public:
  using Request = void*;
  static constexpr int kAnyRank = -1;

  // One that has been announced, and is yet to be received.
  struct Message {
    void* handle;
    size_t source;
    size_t bytes;
  };

  // MPI's plug-ins need its symbols to be global.
  static const Mpi& load() {
    static const auto& loaded = load_module<Mpi, Error>("libisoline-mpi.so", RTLD_GLOBAL,
                                                        "several processes need Open MPI");
    return loaded;
  }

  virtual ~Mpi() = default;

  // This process's place. None if MPI cannot serve several threads.
  virtual std::optional<Launch> start() const = 0;
  virtual void finalize() const = 0;
  // Release 4 prints its advice through mpirun, and blocks until that has been done. That helps
  // while ranks connect. When one dies, mpirun is busy killing the rest, and they could tell
  // nobody.
  virtual void give_no_more_advice() const = 0;

  // Without a request, nobody learns when it is complete.
  virtual int send(std::span<const std::byte> bytes, size_t rank, int tag,
                   Request* request) const = 0;
  virtual int probe(int rank, int tag, std::optional<Message>& found) const = 0;
  // Without a request, it waits.
  virtual int receive(const Message& message, void* room, Request* request) const = 0;
  virtual int test(Request& request, bool& is_complete) const = 0;
};

}  // namespace isoline::collective
