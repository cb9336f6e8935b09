#include "backends/cuda/tile_choice.h"

#include <gtest/gtest.h>

namespace isoline::backends::cuda {
namespace {

TEST(TileChoice, GrowsWithTheRowsButLeavesFewSmsIdle) {
  constexpr GemmFamily kPlain{WeightKind::kBf16, Math::kMmaBf16};
  constexpr GemmFamily kInt4{WeightKind::kInt4, Math::kMmaBytes};
  for (const GpuShape gpu : {GpuShape{80, 108}, {89, 142}, {90, 132}, {121, 48}}) {
    for (const GemmFamily family : {kPlain, kInt4}) {
      const uint32_t count = tile_count(family, gpu.architecture == 90);
      EXPECT_EQ(choose_tile(gpu, family, count, 1, 151'936), 0);
      EXPECT_EQ(tile_of(family, choose_tile(gpu, family, count, 24, 151'936)).tokens, 32);
      const GemmTile middling = tile_of(family, choose_tile(gpu, family, count, 32, 4096));
      EXPECT_GE(middling.tokens, 32) << "the weights would be read again";
      EXPECT_GE(4096 / middling.channels, gpu.multiprocessors / 2);
      EXPECT_EQ(choose_tile(gpu, family, count, 4096, 24'576), count - 1) << gpu.architecture;
      EXPECT_LT(choose_tile(gpu, family, count, 128, 1024), count - 1);
    }
  }
}

}  // namespace
}  // namespace isoline::backends::cuda
