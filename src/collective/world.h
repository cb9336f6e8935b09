#pragma once

#include <chrono>

#include "collective/group.h"

// Ranks that are processes, which a launcher has started and Open MPI connects.
namespace isoline::collective {

struct Launch {
  size_t rank;
  size_t ranks;
};

// What mpirun or srun says, if it started several processes. This does not load MPI.
std::optional<Launch> find_launch();

// A rank has failed if it shows no sign of life for `timeout`, or keeps a step waiting this many
// times as long.
inline constexpr int kTimeoutsPerStep = 20;

// A process can do this once. After a failure it is ended within seconds, whatever it is doing.
std::unique_ptr<Group> join_world(const Launch& launch, std::chrono::seconds timeout);

// For the handler of SIGCONT, which a launcher sends when a rank has died. It kills the others soon
// after, so they look for the dead one in a hurry, to name it and tell their clients.
void expect_lost_rank();

}  // namespace isoline::collective
