#include "backends/interface/runs.h"

#include <gmock/gmock.h>

#include "support/formats.h"
#include "support/property.h"

namespace isoline::backends {
namespace {

using namespace isoline::test;

TEST(Runs, HoldEachColumnOnceAndWithinItsGroup) {
  check_property(500, [] {
    const size_t columns = one_in(3) ? 16 * pick(1, 20) : pick(1, 300);
    const Format kind{.code = pick_from<Code>({Code::kUint8, Code::kUint4, Code::kE2m1}),
                      .group = pick_from<size_t>({1, 13, 16, 24, 32, 33, 128, kWholeRow}),
                      .reordered = one_in(3)};
    const checkpoint::Quantization format = kind.for_columns(columns);
    const Runs runs(format, columns);
    RC_ASSERT(runs.places == runs.count() * runs.length);

    std::vector<size_t> seen;
    for (size_t place = 0; place < runs.places; ++place) {
      const size_t column = runs.column_at(place);
      if (column == Runs::kPadding) continue;
      seen.push_back(column);
      RC_ASSERT(format.group_of(column) == place / runs.length / runs.per_group);
      // Padding comes last in a run.
      if (place % runs.length > 0) RC_ASSERT(size_t{runs.column_at(place - 1)} < column);
    }
    const std::vector<size_t> all = checkpoint::consecutive_rows(0, columns);
    std::ranges::sort(seen);
    RC_ASSERT(seen == all);
  });
}

TEST(Runs, PadAGroupToWholeRunsAndTheLastOneNoFurther) {
  EXPECT_EQ(Runs({Code::kUint4, 24}, 72).count(), 3);
  EXPECT_EQ(Runs({Code::kUint8, 128}, 128 + 33).count(), 4 + 2);
  EXPECT_EQ(Runs({Code::kE2m1, 32}, 64).count(), 4);
}

}  // namespace
}  // namespace isoline::backends
