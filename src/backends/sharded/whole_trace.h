#pragma once

#include <map>

#include "backends/interface/backend.h"
#include "collective/message.h"
#include "graph/shard.h"

namespace isoline::backends::sharded {

// Shows an observer one step as if a single backend had run the whole graph. So the self-check
// covers every rank's weights and kernels, the exchanges, and the sharding pass itself.
class WholeTrace {
 public:
  // On each rank: writes down what one of its groups has made.
  static void record(const graph::Shard& shard, const Trace& trace, collective::Writer& out);

  WholeTrace(const graph::Graph& graph, std::span<const graph::Group> groups,
             const Rounding& rounding, std::string_view kernel, const Observer& observer);

  // Takes what each rank has written down, and shows the groups that are now complete. Fails if two
  // ranks made the same element and disagree: in any bit, if the backend keeps its bits.
  void add(std::span<const collective::Bytes> records);
  // Fails unless every group has been shown.
  void finish() const;

 private:
  static constexpr size_t kNobody = SIZE_MAX;

  struct Partial {
    Matrix values;
    std::vector<size_t> makers;  // The rank that gave each column.
    size_t missing = 0;
    size_t reads_left = 0;
  };

  void add_share(size_t rank, collective::Reader& in);
  void show_next();

  const graph::Graph& graph_;
  std::span<const graph::Group> unshown_;
  Rounding rounding_;
  std::string_view kernel_;
  const Observer& observer_;
  std::vector<std::vector<const graph::Node*>> readers_;
  std::map<graph::ValueId, Partial> partials_;
};

}  // namespace isoline::backends::sharded
