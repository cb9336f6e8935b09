#pragma once

#include "backends/interface/step.h"
#include "collective/message.h"
#include "graph/adapter.h"

// Steps and adapters, as they travel from the leader.
namespace isoline::backends::sharded {

using AdapterId = uint64_t;
inline constexpr AdapterId kNoAdapter = 0;

// What the leader's chunks hold in place of an adapter. Each rank has its own share of it.
struct AdapterHandle : LoadedAdapter {
  AdapterId id = kNoAdapter;
};

// What is shown of a step as it runs.
enum class TraceLevel : uint8_t { kNone, kLeadersGroups, kAllValues };

void write_step(const Step& step, size_t feature_width, collective::Writer& out);

class ReceivedStep {
 public:
  using Find = std::function<const LoadedAdapter*(AdapterId)>;

  // The step points into the message, and lasts until the next call.
  const Step& read(collective::Reader& in, const Find& find);

 private:
  Step step_;
  std::vector<std::vector<Snapshot>> snapshots_;  // By chunk.
};

void write_adapter(const graph::Adapter& adapter, collective::Writer& out);
// The adapter's weights point into the message.
graph::Adapter read_adapter(collective::Reader& in);

}  // namespace isoline::backends::sharded
