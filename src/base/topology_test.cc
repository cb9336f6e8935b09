#include "base/topology.h"

#include <gmock/gmock.h>

#include <thread>

namespace isoline {
namespace {

using testing::ElementsAre;
using testing::FieldsAre;
using testing::IsEmpty;

// With so many cores on each node, and one CPU to a core.
std::vector<Core> machine_with(const std::vector<unsigned>& nodes) {
  std::vector<Core> cores;
  for (unsigned node = 0, cpu = 0; node < nodes.size(); ++node) {
    for (unsigned i = 0; i < nodes[node]; ++i) cores.push_back({{cpu++}, node});
  }
  return cores;
}

auto is_place(size_t threads, const std::vector<unsigned>& nodes) {
  return FieldsAre(threads, nodes, testing::_);
}

TEST(ShareOut, EachRankHasANodeAndThreadsInProportion) {
  EXPECT_THAT(share_out(machine_with({1, 3}), 8, 2),
              ElementsAre(FieldsAre(2, ElementsAre(0), ElementsAre(0)),
                          FieldsAre(6, ElementsAre(1), ElementsAre(1, 2, 3))));
}

TEST(ShareOut, RanksShareNodesOrSpanThem) {
  EXPECT_THAT(share_out(machine_with({4, 4}), 8, 3),
              ElementsAre(is_place(2, {0}), is_place(2, {0}), is_place(4, {1})));
  EXPECT_THAT(share_out(machine_with({2, 2, 2}), 6, 2),
              ElementsAre(is_place(2, {0}), is_place(4, {1, 2})));
}

TEST(ShareOut, OneNodeOrOneRankNeedsNoBinding) {
  EXPECT_THAT(share_out(machine_with({4, 4}), 8, 1), ElementsAre(is_place(8, {})));
  EXPECT_THAT(share_out(machine_with({5}), 5, 2), ElementsAre(is_place(2, {}), is_place(3, {})));
  EXPECT_THAT(share_out(machine_with({2}), 2, 8), testing::Each(is_place(1, {})));
}

TEST(Binding, HoldsForItsScopeAndForThreadsStartedInIt) {
  const std::vector<Core> before = cores_in_affinity_mask();
  ASSERT_THAT(before, testing::Not(IsEmpty()));
  const Core& last = before.back();
  {
    const Binding binding({1, {last.node}, last.cpus});
    std::thread([&] { EXPECT_THAT(cores_in_affinity_mask(), ElementsAre(last)); }).join();
  }
  EXPECT_EQ(cores_in_affinity_mask(), before);
}

}  // namespace
}  // namespace isoline
