#pragma once

#include <map>
#include <mutex>

#include "backends/sharded/messages.h"
#include "backends/sharded/team.h"
#include "graph/shard.h"

namespace isoline::backends::sharded {

using Messages = std::span<const collective::Bytes>;

// One shard, loaded, with the threads that run it.
class Rank {
 public:
  // Where the leader shows a step. Either may throw, and all ranks then give the step up together.
  struct TraceSink {
    Observer see_group;
    std::function<void(Messages)> take_values;  // Each rank's, since the last gather.
  };

  // The calling thread is bound to the place already.
  Rank(const graph::Graph& graph, const Team& team, const Place& place, collective::Link& link);

  const Place& place() const { return place_; }
  Backend& backend() const { return *backend_; }
  ThreadPool& pool() { return pool_; }

  // Any thread may call these two, even during a step.
  void load(AdapterId id, const graph::Adapter& adapter);
  void forget(std::span<const AdapterId> ids);

  // The leader gets the last stage's shares of the logits. Any error but the sink's ends the
  // whole group, since the other ranks would wait for this one.
  Messages run(collective::Bytes message, const TraceSink& sink);

 private:
  struct GivenUp {};

  void run_in_parts(const Step& step);
  void run_under(TraceLevel level, const Step& step, const TraceSink& sink);
  void sync_trace(TraceLevel level, const TraceSink& sink);
  void show(const std::function<void()>& action);
  void post(MatrixView logits);

  collective::Group& group_;
  graph::Layout layout_;
  bool overlaps_;
  Place place_;
  collective::Link& link_;
  graph::Shard shard_;
  ThreadPool pool_;
  std::unique_ptr<Backend> backend_;

  std::mutex mutex_;
  std::map<AdapterId, std::shared_ptr<const LoadedAdapter>> adapters_;

  std::vector<std::byte> message_;
  ReceivedStep received_;
  Step part_;
  std::vector<float> logits_;  // Of the parts so far.
  collective::Writer values_;
  std::exception_ptr sink_error_;
};

}  // namespace isoline::backends::sharded
