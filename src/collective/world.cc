#include "collective/world.h"

#include "base/error.h"

#if defined(ISOLINE_HAS_MPI)

#include <deque>

#include "collective/message.h"
#include "collective/mpi/mpi_link.h"
#include "collective/mpi/watchdog.h"

namespace isoline::collective {
namespace {

// The launcher kills all ranks once one has gone, and the leader has clients to tell first.
constexpr std::chrono::seconds kFollowersLinger{5};

void start_mpi(const Launch& launch) {
  const Mpi& mpi = Mpi::load();
  int threading = 0;
  if (mpi.Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &threading) != MPI_SUCCESS ||
      threading != MPI_THREAD_MULTIPLE) {
    fail("Open MPI cannot start with MPI_THREAD_MULTIPLE");
  }
  mpi.Comm_set_errhandler(mpi.world, mpi.errors_return);
  int rank = 0;
  int ranks = 0;
  mpi.Comm_rank(mpi.world, &rank);
  mpi.Comm_size(mpi.world, &ranks);
  if (static_cast<size_t>(ranks) != launch.ranks || static_cast<size_t>(rank) != launch.rank) {
    fail("this is process {} of {}, but to MPI it is rank {} of {}; with srun, pass --mpi=pmix",
         launch.rank, launch.ranks, rank, ranks);
  }
}

class World final : public Group {
 public:
  World(const Launch& launch, std::chrono::seconds timeout)
      : Group({0, launch.ranks}, {launch.rank, 1}), timeout_(timeout) {
    start_mpi(launch);
    farewell_ = open_link();
    watchdog_.emplace(*this, timeout);
  }
  World(const World&) = delete;
  World& operator=(const World&) = delete;

  // Finalizing waits for all ranks, so it is left out unless all are known to be on their way.
  ~World() override {
    if (std::uncaught_exceptions() > 0) abort(fmt::format("rank {} has stopped", own().first));
    try {
      exchange(*farewell_, {}, all(), all());
    } catch (const Error&) {
      if (own() != kLeader) std::this_thread::sleep_for(kFollowersLinger);
    }
    watchdog_.reset();
    if (!failure()) mpi_.Finalize();
  }

  std::vector<std::unique_ptr<Link>> connect() override {
    std::vector<std::unique_ptr<Link>> links;
    links.push_back(open_link());
    return links;
  }

 private:
  std::unique_ptr<Link> open_link() {
    MpiLink::Buffers& buffers = buffers_.emplace_back();
    return std::make_unique<MpiLink>(*this, Watchdog::kTag + static_cast<int>(buffers_.size()),
                                     kTimeoutsPerStep * timeout_, buffers);
  }

  const Mpi& mpi_ = Mpi::load();
  std::chrono::seconds timeout_;
  std::deque<MpiLink::Buffers> buffers_;
  std::unique_ptr<Link> farewell_;
  std::optional<Watchdog> watchdog_;
};

}  // namespace

std::unique_ptr<Group> join_world(const Launch& launch, std::chrono::seconds timeout) {
  return std::make_unique<World>(launch, timeout);
}

}  // namespace isoline::collective

#else

namespace isoline::collective {

std::unique_ptr<Group> join_world(const Launch& /*launch*/, std::chrono::seconds /*timeout*/) {
  fail("several processes need Open MPI, and this build is without it");
}

}  // namespace isoline::collective

#endif
