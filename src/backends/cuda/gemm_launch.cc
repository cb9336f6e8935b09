#include "backends/cuda/gemm_launch.h"

#include <algorithm>

namespace isoline::backends::cuda {
namespace {

const char* name_of(GemmFamily family) {
#define ISOLINE_MATCH(name, tiles, kind, math, zero, blocks) \
  if (family == GemmFamily{WeightKind::kind, Math::math, Zero::zero, blocks}) return #name;
  ISOLINE_GEMM_FAMILIES(ISOLINE_MATCH)
#undef ISOLINE_MATCH
  fail("the CUDA backend has no matmul for this format");
}

// Only then may FP8 take wgmma or a sliced tile, which scale its sums at the end of a record.
bool scales_by_record(const MatrixLayout& layout) {
  return layout.kind != WeightKind::kE4m3 || layout.groups_are_whole_records();
}

// The grid is that of the tiles, and `rows` those of each.
void launch_ring(const Stream& stream, const Bucket& bucket, const MatmulInput& input,
                 const std::string& kernel, GemmTile tile, LaunchShape shape, size_t rows,
                 const GemmArgs& gemm) {
  constexpr size_t kSharedBytesOfAnSm = size_t{227} << 10U;
  RingArgs args{.gemm = gemm};
  if (gemm.sorted.spans == nullptr) {
    args.sharing = choose_sharing(tile, shape.grid_x, shape.grid_y);
    args.box_rows = u32(std::min<size_t>(round_up(rows, 16), tile.tokens));
    // A CUDA graph's rows may be more than there is room for.
    const size_t all_rows = std::min(bucket.rows(input.axis), input.most_picks);
    const size_t halves = args.sharing == Sharing::kActivations ? 2 : 1;
    args.x = stream.gpu().tensor_map(gemm.x.data, gemm.x.stride, {gemm.x_bytes, all_rows},
                                     {kRowBytes, args.box_rows / halves});
    if (takes_integers(gemm.layout.kind)) {
      args.block_scales = stream.gpu().tensor_map(gemm.x.data, gemm.x.stride,
                                                  {gemm.x.stride, all_rows}, {16, args.box_rows});
    }
  }
  args.grid_x = u32(args.sharing == Sharing::kWeights ? ceil_div(shape.grid_x, 2) : shape.grid_x);
  args.grid_y = u32(args.sharing == Sharing::kActivations ? shape.grid_y / 2 : shape.grid_y);
  shape.cluster = args.sharing == Sharing::kNothing ? 1 : 2;
  const size_t resident =
      stream.gpu().shape().multiprocessors * (kSharedBytesOfAnSm / shape.shared_bytes);
  // A check has few tiles, and should see a block go from one to the next.
  const size_t clusters = bucket.most_channels != SIZE_MAX ? 1 : ceil_div(resident, shape.cluster);
  shape.grid_x = shape.cluster * std::min(size_t{args.grid_x} * args.grid_y, clusters);
  shape.grid_y = 1;
  stream.launch(kernel, shape, args);
}

}  // namespace

GemmFamily family_of(const MatrixLayout& layout, DType input) {
  if (layout.blocks_per_scale > 1)
    return {layout.kind, Math::kMmaBytes, Zero::kMiddle, layout.blocks_per_scale};
  if (takes_integers(layout.kind)) return {layout.kind, Math::kMmaBytes, layout.zero};
  if (input == DType::kF32) return {layout.kind, Math::kFma};
  return {layout.kind, input == DType::kBf16 ? Math::kMmaBf16 : Math::kMmaF16};
}

void launch_gemm(const Stream& stream, const Bucket& bucket, const MatmulInput& input,
                 GemmArgs args, size_t matrices) {
  const GemmFamily family = family_of(args.layout, input.x.type);
  const bool is_grouped = input.sorted.spans != nullptr;
  const size_t all_rows = bucket.rows(input.axis);
  if (all_rows == 0) return;
  const size_t picks = all_rows * input.picks.top_k;
  const size_t spans = std::min(picks, input.experts);
  const size_t rows = is_grouped ? ceil_div(picks, spans)
                                 : std::min<size_t>(all_rows, args.end_pick) - args.first_pick;
  // Half of the experts have more than their share.
  const size_t usual_rows = is_grouped ? std::min(all_rows, rows + rows / 4) : rows;
  size_t strips = 0;
  for (size_t i = 0; i < matrices; ++i) strips += args.matrices[i].first.strip_count;
  const GpuShape& gpu = stream.gpu().shape();
  const uint32_t count = tile_count(family, bucket.uses_wgmma && scales_by_record(args.layout));
  uint32_t variant =
      bucket.variant ? std::min(*bucket.variant, count - 1)
                     : choose_tile(gpu, family, count, usual_rows, spans * strips * kStripChannels);
  if (tile_of(family, variant).is_sliced() && !scales_by_record(args.layout)) ++variant;

  const GemmTile tile = tile_of(family, variant);
  const size_t per_block = tile.channels / kStripChannels / (args.is_gated ? 2 : 1);
  size_t blocks = 0;
  std::ranges::fill(args.first_blocks, kNoIndex);
  for (size_t i = 0; i < (args.is_gated ? 1 : matrices); ++i) {
    args.first_blocks[i] = u32(blocks);
    const size_t own = args.matrices[i].first.strip_count;
    blocks += ceil_div(std::min(own, bucket.most_channels / kStripChannels), per_block);
  }
  args.rows = bucket.step_rows(input.axis);
  args.sorted = input.sorted;
  // The blocks of an expert that has more than twice its share take several tiles each. wgmma's
  // blocks go through the grid in turn, and cannot afford places that are mostly empty.
  const size_t most_rows = is_grouped && !tile.uses_wgmma ? std::min(all_rows, 2 * rows) : rows;
  args.splits = u32(ceil_div(most_rows, tile.tokens));
  LaunchShape shape{spans * args.splits, blocks, tile.threads(), GemmMemory(family, tile).bytes};
  if (tile.is_for_decoding()) {
    const auto [ring, bytes] = choose_ring(gpu, family, tile, args.layout,
                                           is_grouped ? all_rows : rows, shape.grid_x * blocks);
    args.ring = ring;
    shape.threads = tile.threads(ring.slices);
    shape.shared_bytes = bytes;
  }
  const std::string kernel = fmt::format("gemm_{}_{}", name_of(family), variant);
  if (!tile.uses_wgmma) return stream.launch(kernel, shape, args);
  launch_ring(stream, bucket, input, kernel, tile, shape, rows, args);
}

}  // namespace isoline::backends::cuda
