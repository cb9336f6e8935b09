#include "backends/interface/quant_blocks.h"

#include <gmock/gmock.h>

#include "support/formats.h"
#include "support/property.h"

namespace isoline::backends {
namespace {

using namespace isoline::test;

TEST(QuantBlocks, HoldEachColumnOnceAndWithinItsGroup) {
  check_property(500, [] {
    const size_t columns = one_in(3) ? 16 * pick(1, 20) : pick(1, 300);
    const Format kind{.code = pick_from<Code>({Code::kUint8, Code::kUint4, Code::kE2m1}),
                      .group = pick_from<size_t>({1, 13, 16, 24, 32, 33, 128, kWholeRow}),
                      .reordered = one_in(3)};
    const checkpoint::Quantization format = kind.for_columns(columns);
    const QuantBlocks blocks(format, columns);
    RC_ASSERT(blocks.places == blocks.count() * blocks.length);

    std::vector<size_t> seen;
    for (size_t place = 0; place < blocks.places; ++place) {
      const size_t column = blocks.column_at(place);
      if (column == QuantBlocks::kPadding) continue;
      seen.push_back(column);
      RC_ASSERT(format.group_of(column) == place / blocks.length / blocks.per_group);
      // Padding comes last in a block.
      if (place % blocks.length > 0) RC_ASSERT(size_t{blocks.column_at(place - 1)} < column);
    }
    const std::vector<size_t> all = checkpoint::consecutive_rows(0, columns);
    std::ranges::sort(seen);
    RC_ASSERT(seen == all);
  });
}

TEST(QuantBlocks, ShareAScaleOnlyWithinAGroupOfNibblesOrIfRotated) {
  EXPECT_EQ(QuantBlocks({Code::kUint4, 128}, 1024).scales(), 8);
  EXPECT_EQ(QuantBlocks({Code::kUint4, 576}, 576).scales(), 5);
  EXPECT_EQ(QuantBlocks({Code::kUint4, 192}, 576).scales(), 18);
  EXPECT_EQ(QuantBlocks({Code::kUint4, 64}, 1024).scales(), 32);
  EXPECT_EQ(QuantBlocks({Code::kUint8, 128}, 1024).scales(), 32);
  const QuantBlocks rotated(checkpoint::rotated_format(Code::kUint8), 256 + 50);
  EXPECT_EQ(rotated.scales(), 2);
  EXPECT_EQ(rotated.rotated_places, 256);
}

TEST(QuantBlocks, PadAGroupToWholeBlocksAndTheLastOneNoFurther) {
  EXPECT_EQ(QuantBlocks({Code::kUint4, 24}, 72).count(), 3);
  EXPECT_EQ(QuantBlocks({Code::kUint8, 128}, 128 + 33).count(), 4 + 2);
  EXPECT_EQ(QuantBlocks({Code::kE2m1, 32}, 64).count(), 4);
}

}  // namespace
}  // namespace isoline::backends
