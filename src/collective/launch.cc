#include "base/environment.h"
#include "base/strings.h"
#include "collective/world.h"

namespace isoline::collective {

// SLURM_NTASKS would not do: a batch script has it too, and is one process.
std::optional<Launch> find_launch() {
  const auto number = [](const char* by_mpirun, const char* by_srun) {
    return parse_number<size_t>(environment({by_mpirun, by_srun}).value_or(""));
  };
  const std::optional<size_t> rank = number("OMPI_COMM_WORLD_RANK", "SLURM_PROCID");
  const std::optional<size_t> ranks = number("OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS");
  if (!rank || !ranks || *ranks < 2) return std::nullopt;
  return Launch{*rank, *ranks};
}

}  // namespace isoline::collective
