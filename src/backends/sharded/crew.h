#pragma once

#include <thread>

#include "backends/sharded/rank.h"

namespace isoline::backends::sharded {

// The ranks of one process. Each but the leader has a thread, which obeys the leader's orders.
class Crew {
 public:
  // The graph has been through select_early. In the leader's process this returns once every rank
  // of the team has loaded its shard, or throws the first one's error.
  Crew(const graph::Graph& graph, const Team& team);
  Crew(const Crew&) = delete;
  Crew& operator=(const Crew&) = delete;
  // The leader's dismisses all ranks. Any other waits for that, or for a failure.
  ~Crew();

  // The rest is for the leader's process.
  const Rank& leader() const { return *ranks_[0]; }
  Messages run(collective::Bytes order, const Rank::Audience& audience);
  // Any thread may call this, even during a step.
  void load(AdapterId id, const graph::Adapter& adapter, std::span<const AdapterId> forgotten);

 private:
  void start(size_t member);
  void report(collective::Link& link, const std::function<void()>& attempt) const;
  void obey_steps(size_t member);
  void obey_loads();
  void spawn(size_t member, const std::function<void()>& work);
  void dismiss() noexcept;
  bool leads() const { return team_.group.own().first == 0; }
  bool spans_processes() const { return team_.group.own().count < team_.layout.ranks(); }

  graph::Graph graph_;
  Team team_;
  std::vector<std::unique_ptr<collective::Link>> steps_;  // These three are by member.
  std::vector<std::unique_ptr<collective::Link>> loads_;
  std::vector<std::unique_ptr<Rank>> ranks_;
  std::mutex loading_;
  std::vector<std::jthread> threads_;
};

}  // namespace isoline::backends::sharded
