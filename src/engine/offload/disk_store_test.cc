#include <gtest/gtest.h>
#include <sys/resource.h>

#include <array>

#include "engine/offload/block_store.h"
#include "support/temporary_folder.h"

namespace isoline::engine {
namespace {

TEST(DiskStoreTest, ABlockOutlastsALackOfDescriptors) {
  const test::TemporaryFolder folder;
  const auto store = open_disk_store(folder.path(), 1U << 20U);
  const Digest key{1};
  const std::array<std::byte, 8> value{std::byte{7}};
  std::array<std::byte, 8> found{};
  EXPECT_FALSE(store->read(key, found));  // UBSan needs a descriptor for the first such error.
  store->write(key, value);

  rlimit usual{};
  ASSERT_EQ(::getrlimit(RLIMIT_NOFILE, &usual), 0);
  const rlimit none{0, usual.rlim_max};
  ASSERT_EQ(::setrlimit(RLIMIT_NOFILE, &none), 0);
  const bool was_read = store->read(key, found);
  ASSERT_EQ(::setrlimit(RLIMIT_NOFILE, &usual), 0);

  EXPECT_FALSE(was_read);
  EXPECT_TRUE(store->read(key, found));
  EXPECT_EQ(found, value);
}

}  // namespace
}  // namespace isoline::engine
