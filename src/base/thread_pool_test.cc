#include "base/thread_pool.h"

#include <gmock/gmock.h>

#include <latch>
#include <limits>

#include "base/topology.h"
#include "support/errors.h"

namespace isoline {
namespace {

using ::testing::Each;

class ThreadPoolTest : public ::testing::TestWithParam<size_t> {
 protected:
  // Holds each call until all have begun, so that every thread of the pool makes exactly one.
  template <typename Body>
  void on_every_thread(const Body& body) {
    std::latch begun(static_cast<ptrdiff_t>(pool.size()));
    pool.for_each(pool.size(), [&](size_t /*index*/, size_t thread) {
      begun.arrive_and_wait();
      body(thread);
    });
  }

  ThreadPool pool{GetParam()};
};

INSTANTIATE_TEST_SUITE_P(Threads, ThreadPoolTest, ::testing::Values(1, 2, 5, 70),
                         ::testing::PrintToStringParamName());

// The counters are plain, so the thread sanitizer also checks that a loop orders memory.
TEST_P(ThreadPoolTest, CallsEachIndexOnceInLoopAfterLoop) {
  for (size_t count = 0; count < 300; ++count) {
    std::vector<int> calls(count);
    pool.for_each(count, [&](size_t index, size_t /*thread*/) { ++calls.at(index); });
    ASSERT_THAT(calls, Each(1));
  }
}

TEST_P(ThreadPoolTest, CallsThatOverlapHaveDifferentThreadNumbers) {
  for (int round = 0; round < 10; ++round) {
    std::vector<int> calls(GetParam());
    on_every_thread([&](size_t thread) { ++calls.at(thread); });
    ASSERT_THAT(calls, Each(1));
  }
}

TEST_P(ThreadPoolTest, OthersTakeOverTheShareOfAThreadThatIsHeldUp) {
  if (pool.size() == 1) GTEST_SKIP() << "there are no others";
  constexpr size_t kShare = 5;
  for (const size_t share : {size_t{0}, pool.size() / 2, pool.size() - 1}) {
    std::latch others(static_cast<ptrdiff_t>(kShare * pool.size() - 1));
    pool.for_each(kShare * pool.size(), [&](size_t index, size_t /*thread*/) {
      if (index == share * kShare) return others.wait();
      others.count_down();
    });
    EXPECT_TRUE(others.try_wait());
  }
}

TEST_P(ThreadPoolTest, AnExceptionFromAnyThreadReachesTheCallerOnce) {
  for (const size_t thrower : {size_t{0}, pool.size() - 1}) {
    const auto body = [&](size_t thread) {
      if (thread == thrower) fail("thread {}", thread);
    };
    EXPECT_EQ(test::error_of([&] { on_every_thread(body); }), fmt::format("thread {}", thrower));
    EXPECT_NO_THROW(on_every_thread([](size_t /*thread*/) {}));
  }
  EXPECT_THROW(on_every_thread([](size_t /*thread*/) { fail("all at once"); }), Error);
}

TEST_P(ThreadPoolTest, FlushesDenormalsInsideALoopAndOnlyThere) {
  const volatile float smallest_normal = std::numeric_limits<float>::min();
  std::vector<float> halves(pool.size(), 1);
  on_every_thread([&](size_t thread) { halves[thread] = smallest_normal / 2; });
  EXPECT_THAT(halves, Each(0));
  EXPECT_GT(smallest_normal / 2, 0);
}

// The cores on which each thread may run, once the pool has been asked to pin them.
std::vector<std::vector<Core>> cores_by_thread(size_t threads) {
  ThreadPool pool(threads);
  pool.pin_workers();
  std::vector<std::vector<Core>> cores(threads);
  std::latch begun(static_cast<ptrdiff_t>(threads));
  pool.for_each(threads, [&](size_t /*index*/, size_t thread) {
    begun.arrive_and_wait();
    cores[thread] = cores_in_affinity_mask();
  });
  return cores;
}

TEST(Pinning, GivesEachWorkerACoreOnlyIfThePoolFitsTheCores) {
  const std::vector<Core> all = cores_in_affinity_mask();
  const std::vector<std::vector<Core>> pinned = cores_by_thread(all.size());
  EXPECT_EQ(pinned[0], all);
  for (size_t thread = 1; thread < all.size(); ++thread) {
    EXPECT_EQ(pinned[thread], std::vector{all[thread]});
  }
  EXPECT_THAT(cores_by_thread(all.size() + 1), Each(all));
}

}  // namespace
}  // namespace isoline
