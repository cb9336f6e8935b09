#include "backends/pjrt/passes.h"

#include <gmock/gmock.h>

#include <map>
#include <set>

#include "support/property.h"

namespace isoline::backends::pjrt {
namespace {

using test::pick;
using ::testing::ElementsAre;

std::set<size_t> prefill_sizes(size_t largest, bool enabled = true) {
  std::set<size_t> sizes;
  const Buckets buckets = Buckets::for_text({.enabled = enabled}, {.tokens = largest}, 1, 4096);
  for (const Shape& shape : buckets.shapes()) {
    if (shape.tokens > 1) sizes.insert(shape.tokens);
  }
  return sizes;
}

TEST(Buckets, HaveTheDefaultsOfNxdInference) {
  EXPECT_THAT(prefill_sizes(32), ElementsAre(32));
  EXPECT_THAT(prefill_sizes(600), ElementsAre(128, 256, 600));
  EXPECT_THAT(prefill_sizes(800), ElementsAre(128, 256, 512, 800));
  EXPECT_THAT(prefill_sizes(800, false), ElementsAre(800));
}

TEST(Passes, HoldEveryRowOutputAndSnapshotOnceAndInOrder) {
  test::check_property(100, [] {
    const Buckets buckets =
        Buckets::for_text({.prefill = {pick(1, 9), pick(10, 50)}}, {}, pick(1, 20), 300);
    const LoadedAdapter adapter;
    std::vector<std::vector<Snapshot>> snapshots(pick(1, 30));
    Step step;
    size_t snapshots_left = 0;
    for (std::vector<Snapshot>& own : snapshots) {
      const size_t first = pick(0, 200);
      const std::vector<TokenId> tokens(pick(0, 1) == 0 ? 1 : pick(1, 100));
      if (pick(0, 3) == 0) own.push_back({first + pick(1, tokens.size())});
      snapshots_left += own.size();
      step.add(tokens, first, {}, pick(0, tokens.size()), pick(0, 3) == 0 ? &adapter : nullptr)
          .snapshots = own;
    }

    std::map<const Chunk*, size_t> done;
    std::multiset<size_t> outputs;
    for (const Pass& pass : plan_passes(step, buckets)) {
      RC_ASSERT(std::ranges::count(buckets.shapes(), pass.shape) == 1);
      RC_ASSERT(pass.lanes.size() <= pass.shape.sequences &&
                pass.outputs.size() <= pass.shape.outputs);
      for (const Pass::Lane& lane : pass.lanes) {
        const size_t end = lane.first_position + lane.length;
        RC_ASSERT(lane.first_position == lane.chunk->first_position + done[lane.chunk]);
        RC_ASSERT(lane.length <= pass.shape.tokens && end <= pass.shape.context);
        RC_ASSERT(lane.chunk->adapter == pass.lanes[0].chunk->adapter);
        done[lane.chunk] += lane.length;
        if (lane.snapshot == nullptr) continue;
        RC_ASSERT(lane.snapshot->length == end && pass.shape.tokens > 1);
        --snapshots_left;
      }
      for (const Pass::Place& place : pass.outputs) outputs.insert(place.in_step);
    }
    for (const Chunk& chunk : step.chunks) RC_ASSERT(done[&chunk] == chunk.length);
    RC_ASSERT(snapshots_left == 0U);
    RC_ASSERT(std::ranges::equal(outputs, checkpoint::consecutive_rows(0, step.outputs.size())));
  });
}

}  // namespace
}  // namespace isoline::backends::pjrt
