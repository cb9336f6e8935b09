#pragma once

#define OMPI_SKIP_MPICXX
#include <dlfcn.h>
#include <mpi.h>

#include "base/error.h"

namespace isoline::collective {

// Open MPI's functions. It is loaded only under a launcher, so the program starts without it.
class Mpi {
 public:
  static const Mpi& load() {
    static const Mpi kLoaded;
    return kLoaded;
  }

  // Release 4 prints its advice through mpirun, and blocks until that has been done. That helps
  // while ranks connect. When one dies, mpirun is busy killing the rest, and they could tell
  // nobody.
  void give_no_more_advice() const {
    if (void* quiet = ::dlsym(library_, "orte_execute_quiet")) *static_cast<bool*>(quiet) = true;
  }

 private:
  Mpi() = default;

  // MPI's plug-ins need its symbols to be global. Releases 3 to 5 all have this name.
  static void* open() {
    void* library = ::dlopen("libmpi.so.40", RTLD_NOW | RTLD_GLOBAL);
    if (library == nullptr) fail("several processes need Open MPI: {}", ::dlerror());
    return library;
  }

  void* find(const char* name) const {
    void* symbol = ::dlsym(library_, name);
    if (symbol == nullptr) fail("the MPI library has no {}; only Open MPI is supported", name);
    return symbol;
  }

  void* library_ = open();

 public:
  // The header's names for these would make the linker want the library.
  MPI_Comm world = static_cast<MPI_Comm>(find("ompi_mpi_comm_world"));
  MPI_Datatype byte = static_cast<MPI_Datatype>(find("ompi_mpi_byte"));
  MPI_Errhandler errors_return = static_cast<MPI_Errhandler>(find("ompi_mpi_errors_return"));

// NOLINTBEGIN(bugprone-macro-parentheses): it declares a member.
#define ISOLINE_FUNCTION(name) \
  decltype(&::MPI_##name) name = reinterpret_cast<decltype(&::MPI_##name)>(find("MPI_" #name))
  // NOLINTEND(bugprone-macro-parentheses)
  ISOLINE_FUNCTION(Comm_rank);
  ISOLINE_FUNCTION(Comm_set_errhandler);
  ISOLINE_FUNCTION(Comm_size);
  ISOLINE_FUNCTION(Finalize);
  ISOLINE_FUNCTION(Get_count);
  ISOLINE_FUNCTION(Improbe);
  ISOLINE_FUNCTION(Imrecv);
  ISOLINE_FUNCTION(Init_thread);
  ISOLINE_FUNCTION(Isend);
  ISOLINE_FUNCTION(Mrecv);
  ISOLINE_FUNCTION(Request_free);
  ISOLINE_FUNCTION(Test);
#undef ISOLINE_FUNCTION
};

}  // namespace isoline::collective
