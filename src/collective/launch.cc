#include "base/environment.h"
#include "base/error.h"
#include "base/strings.h"
#include "collective/world.h"

namespace isoline::collective {
namespace {

size_t count_in(const char* variable) {
  return parse_number<size_t>(environment({variable}).value_or("")).value_or(0);
}

// Open MPI's library cannot join those processes, so each would start a server of its own.
void refuse_from(size_t least, std::initializer_list<const char*> variables) {
  for (const char* variable : variables) {
    if (count_in(variable) < least) continue;
    fail(
        "{}={} says that another MPI's launcher has started several processes; use Open MPI's "
        "mpirun, or srun --mpi=pmix",
        variable, count_in(variable));
  }
}

std::optional<Launch> launch_by(const char* rank, const char* size) {
  if (!environment({rank}) || count_in(size) < 2) return std::nullopt;
  return Launch{count_in(rank), count_in(size)};
}

}  // namespace

// SLURM_NTASKS would not do: a batch script has it too, and is one process.
std::optional<Launch> find_launch() {
  if (environment({"OMPI_COMM_WORLD_SIZE"}))
    return launch_by("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE");
  // srun may set PMI_SIZE itself. MPICH inside a Slurm job inherits a step that is not its own.
  if (count_in("PMI_SIZE") != count_in("SLURM_STEP_NUM_TASKS")) refuse_from(2, {"PMI_SIZE"});
  refuse_from(2, {"MPI_LOCALNRANKS", "MV2_COMM_WORLD_SIZE"});
  const std::optional<Launch> step = launch_by("SLURM_PROCID", "SLURM_STEP_NUM_TASKS");
  if (!step) refuse_from(1, {"PMI_RANK", "PMI_ID", "PMIX_RANK"});
  return step;
}

}  // namespace isoline::collective
