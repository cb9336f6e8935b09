#include "collective/world.h"

#include "base/error.h"

#include <deque>

#include "collective/message.h"
#include "collective/mpi/mpi_link.h"
#include "collective/mpi/watchdog.h"

namespace isoline::collective {
namespace {

// The launcher kills all ranks once one has gone, and the leader has clients to tell first.
constexpr std::chrono::seconds kFollowersLinger{5};

void start_mpi(const Launch& launch) {
  const std::optional<Launch> own = Mpi::load().start();
  if (!own) fail("Open MPI cannot start with MPI_THREAD_MULTIPLE");
  if (own->ranks != launch.ranks || own->rank != launch.rank) {
    fail("this is process {} of {}, but to MPI it is rank {} of {}; with srun, pass --mpi=pmix",
         launch.rank, launch.ranks, own->rank, own->ranks);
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
    if (!failure()) mpi_.finalize();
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

void expect_lost_rank() { Watchdog::hurry(); }

std::unique_ptr<Group> join_world(const Launch& launch, std::chrono::seconds timeout) {
  return std::make_unique<World>(launch, timeout);
}

}  // namespace isoline::collective
