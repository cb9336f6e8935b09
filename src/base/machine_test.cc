#include "base/machine.h"

#include <gmock/gmock.h>

#include <map>

#include "support/temporary_folder.h"

namespace isoline {
namespace {

using ::testing::FieldsAre;

constexpr std::nullopt_t kNoLimit = std::nullopt;

ContainerLimits limits_of(std::string_view membership,
                          const std::map<std::string, std::string>& files) {
  const test::TemporaryFolder root;
  root.write("proc/self/cgroup", membership);
  for (const auto& [name, contents] : files) root.write("sys/fs/cgroup/" + name, contents + "\n");
  return container_limits(root.path());
}

TEST(ContainerLimits, AreAbsentWhenNoneIsSet) {
  EXPECT_THAT(container_limits(test::TemporaryFolder().path()),
              FieldsAre(kNoLimit, kNoLimit, kNoLimit));
  EXPECT_THAT(limits_of("0::/\n", {{"cpu.max", "max 100000"}, {"memory.max", "max"}}),
              FieldsAre(kNoLimit, kNoLimit, kNoLimit));
  EXPECT_THAT(
      limits_of("1:cpu:/\n", {{"cpu/cpu.cfs_quota_us", "-1"}, {"cpu/cpu.cfs_period_us", "100000"}}),
      FieldsAre(kNoLimit, kNoLimit, kNoLimit));
}

TEST(ContainerLimits, V2CountsThePageCacheAsFree) {
  EXPECT_THAT(limits_of("0::/\n", {{"cpu.max", "150000 100000"},
                                   {"memory.max", "1000"},
                                   {"memory.current", "700"},
                                   {"memory.stat", "anon 5\ninactive_file 200\nactive_file 30"}}),
              FieldsAre(1.5, 530, 1000));
}

TEST(ContainerLimits, V2StaysBelowWhereItWouldBeThrottled) {
  EXPECT_THAT(limits_of("0::/\n",
                        {{"memory.max", "max"}, {"memory.high", "800"}, {"memory.current", "700"}}),
              FieldsAre(kNoLimit, 100, 800));
}

TEST(ContainerLimits, TheTightestAncestorDecidesAndSiblingsDoNot) {
  EXPECT_THAT(limits_of("0::/pod/a:b\n", {{"pod/cpu.max", "400 100"},
                                          {"pod/memory.max", "1000"},
                                          {"pod/memory.current", "900"},
                                          {"pod/a:b/cpu.max", "200 100"},
                                          {"pod/a:b/memory.max", "500"},
                                          {"pod/other/cpu.max", "100 100"}}),
              FieldsAre(2, 100, 500));
}

// Docker names the host's path to the group, but mounts the group itself at the top.
TEST(ContainerLimits, V1FindsEachControllerInItsOwnFolder) {
  EXPECT_THAT(limits_of("5:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc\n1:name=systemd:/\n",
                        {{"cpu,cpuacct/cpu.cfs_quota_us", "50000"},
                         {"cpu,cpuacct/cpu.cfs_period_us", "100000"},
                         {"memory/memory.limit_in_bytes", "8000000000"},
                         {"memory/memory.usage_in_bytes", "3000000000"},
                         {"memory/memory.stat", "inactive_file 1\ntotal_inactive_file 7"}}),
              FieldsAre(0.5, 5'000'000'007, 8'000'000'000));
}

TEST(ContainerLimits, CountersThatDisagreeDoNotWrapAround) {
  EXPECT_EQ(limits_of("0::/\n", {{"memory.max", "10"}, {"memory.current", "11"}}).free_memory, 0);
  EXPECT_EQ(
      limits_of("0::/\n",
                {{"memory.max", "10"}, {"memory.current", "3"}, {"memory.stat", "active_file 4"}})
          .free_memory,
      10);
}

}  // namespace
}  // namespace isoline
