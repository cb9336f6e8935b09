#pragma once

#include <thread>

#include "backends/sharded/rank.h"

namespace isoline::backends::sharded {

// The ranks of one process. Each but the leader has a thread, which serves the leader's messages.
class WorkerGroup {
 public:
  // The graph has been through select_early. In the leader's process this returns once every rank
  // of the team has loaded its shard, or throws the first one's error.
  WorkerGroup(const graph::Graph& graph, const Team& team);
  WorkerGroup(const WorkerGroup&) = delete;
  WorkerGroup& operator=(const WorkerGroup&) = delete;
  // The leader's dismisses all ranks. Any other waits for that, or for a failure.
  ~WorkerGroup();

  // The rest is for the leader's process.
  Rank& leader() const { return *ranks_[0]; }
  Messages run(collective::Bytes message, const Rank::TraceSink& sink);
  // Any thread may call this, even during a step.
  void load(AdapterId id, const graph::Adapter& adapter, std::span<const AdapterId> forgotten);
  // As Backend has them. A block is the ranks' shares, in order.
  size_t block_bytes();
  void export_block(BlockId block, std::span<std::byte> out);
  void import_block(BlockId block, collective::Bytes bytes);
  void prefault_block(BlockId block);  // Only this process's shares.

 private:
  // What the leader asks of other processes, beside the steps.
  struct Order {
    enum class Kind : size_t { kAdapter, kBlockSize, kExport, kImport };

    Kind kind;
    size_t number;  // The adapter's bytes, or the block.
  };

  void announce(Order order);
  void receive_adapter(size_t bytes);
  Messages gather_block(Order order);
  void scatter_block(BlockId block, collective::Bytes bytes);
  void start(size_t member);
  void report(collective::Link& link, const std::function<void()>& attempt) const;
  void serve_steps(size_t member);
  void serve_loads();
  void spawn(size_t member, const std::function<void()>& work);
  void dismiss() noexcept;
  bool leads() const { return team_.group.own().first == 0; }
  bool spans_processes() const { return team_.group.own().count < team_.layout.ranks(); }

  graph::Graph graph_;
  Team team_;
  std::vector<std::unique_ptr<collective::Link>> steps_;  // The links and the ranks are by member.
  std::vector<std::unique_ptr<collective::Link>> loads_;
  std::vector<std::unique_ptr<Rank>> ranks_;
  std::mutex loading_;
  std::vector<size_t> block_shares_;  // By rank, if they are processes.
  std::vector<std::jthread> threads_;
};

}  // namespace isoline::backends::sharded
