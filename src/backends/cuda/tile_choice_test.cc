#include "backends/cuda/tile_choice.h"

#include <gtest/gtest.h>

#include <array>

namespace isoline::backends::cuda {
namespace {

TEST(TileChoice, GrowsWithTheRowsButLeavesFewSmsIdle) {
  constexpr GemmFamily kPlain{WeightKind::kBf16, Math::kMmaBf16};
  constexpr GemmFamily kInt4{WeightKind::kInt4, Math::kMmaBytes};
  for (const GpuShape gpu : {GpuShape{80, 108}, {89, 142}, {90, 132}, {121, 48}}) {
    for (const GemmFamily family : {kPlain, kInt4}) {
      const uint32_t count = tile_count(family, gpu.architecture == 90);
      EXPECT_TRUE(tile_of(family, choose_tile(gpu, family, count, 1, 2048)).is_sliced());
      EXPECT_TRUE(tile_of(family, choose_tile(gpu, family, count, 1, 151'936)).is_for_decoding());
      EXPECT_EQ(tile_of(family, choose_tile(gpu, family, count, 24, 151'936)).tokens, 32);
      const GemmTile middling = tile_of(family, choose_tile(gpu, family, count, 32, 4096));
      EXPECT_GE(middling.tokens, 32) << "the weights would be read again";
      EXPECT_GE(4096 / middling.channels, gpu.multiprocessors / 2);
      EXPECT_EQ(choose_tile(gpu, family, count, 4096, 24'576), count - 1) << gpu.architecture;
      EXPECT_LT(choose_tile(gpu, family, count, 128, 1024), count - 1);
    }
  }
}

TEST(TileChoice, GivesRingsThatFitAndThatEverySliceHasAStepOf) {
  constexpr size_t kMostRecords = 200;
  for (const GpuShape gpu : {GpuShape{80, 108}, {90, 132}, {121, 48}}) {
#define ISOLINE_FAMILY(name, tiles, kind, math, zero, blocks) \
  GemmFamily{WeightKind::kind, Math::math, Zero::zero, blocks},
    for (const GemmFamily family : {ISOLINE_GEMM_FAMILIES(ISOLINE_FAMILY)}) {
#undef ISOLINE_FAMILY
      for (const GemmTile tile : {tile_of(family, 0), tile_of(family, 1)}) {
        for (size_t i = 0; i < 32 * kMostRecords && tile.is_for_decoding(); ++i) {
          const size_t rows = std::array{1, 2, 3, 4, 5, 8, 16, 70}[i % 8];
          const size_t blocks = std::array{1, 128, 192, 5000}[i / 8 % 4];
          const MatrixLayout layout{.kind = family.kind,
                                    .records = static_cast<uint32_t>(1 + i / 32),
                                    .record_bytes = most_record_bytes(family)};
          const auto [ring, bytes] = choose_ring(gpu, family, tile, layout, rows, blocks);
          ASSERT_LE(bytes, size_t{gpu.architecture == 90 ? 227U : 99U} << 10U);
          EXPECT_GE(ring.rows, std::min<size_t>(rows, tile.tokens));
          ASSERT_LT((ring.slices - 1) * tile.depth, layout.records);
          EXPECT_LE(tile.threads(ring.slices), tile.most_threads());
        }
      }
    }
  }
}

}  // namespace
}  // namespace isoline::backends::cuda
