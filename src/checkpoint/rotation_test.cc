#include "checkpoint/rotation.h"

#include <gmock/gmock.h>

#include <bit>

#include "support/numbers.h"

namespace isoline::checkpoint {
namespace {

TEST(Rotation, IsSylvestersHadamardMatrixWithSignsAndLeavesTheTail) {
  for (size_t j = 0; j < kRotatedRun; ++j) {
    std::vector<float> row(2 * kRotatedRun + 63, 3);
    std::fill_n(row.begin(), 2 * kRotatedRun, 0);
    row[kRotatedRun + j] = 8;
    std::vector<float> expected = row;
    for (size_t i = 0; i < kRotatedRun; ++i) {
      const int signs = std::popcount(i & j) + std::popcount(j % 8 & j / 8);
      expected[kRotatedRun + i] = signs % 2 == 0 ? 1 : -1;
    }
    rotate(row);
    ASSERT_EQ(row, expected) << "column " << j;
  }
}

TEST(Rotation, SpreadsAMeanEvenly) {
  std::vector<float> row(kRotatedRun, 5);
  rotate(row);
  EXPECT_THAT(row, ::testing::Each(::testing::AnyOf(5, -5)));
}

TEST(Rotation, IsUndoneExactlyForWholeNumbers) {
  const std::vector<uint8_t> bytes = test::Numbers(0).bytes(3 * kRotatedRun + 7, 256);
  const std::vector<float> original(bytes.begin(), bytes.end());
  std::vector<float> row = original;
  unrotate(row);
  EXPECT_NE(row, original);
  rotate(row);
  EXPECT_EQ(row, original);
}

}  // namespace
}  // namespace isoline::checkpoint
