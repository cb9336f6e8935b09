#include "backends/cuda/tile_choice.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "backends/cuda/allocator.h"
#include "base/arithmetic.h"

namespace isoline::backends::cuda {
namespace {

// What one SM does in a cycle. These follow from NVIDIA's published rates, and only Hopper's
// choices have been timed; the `tiles` stage of scripts/gpu-check shows where a row chooses badly.
struct SmRates {
  int first_architecture;
  double mma_flops;  // With mma.sync, which on Hopper has five eighths of the peak.
  double fma_flops;
  double l2_bytes;
};

constexpr std::array kSmRates{
    SmRates{120, 1024, 256, 32},  // GB10, RTX 50
    SmRates{90, 2560, 256, 48},   // H100, H200, B200
    SmRates{86, 1024, 256, 32},   // A10, L4, L40S, RTX 30 and 40
    SmRates{0, 2048, 128, 40},    // A100
};
constexpr double kSharedBytesPerCycle = 128;
constexpr double kWgmmaFlops = 4096;
constexpr double kSaturatedL2Bytes = 37;  // On an H100, once most SMs fetch at once.

// For each place of the depth, on the SM that gets the most blocks.
double cycles_of(const GpuShape& gpu, GemmFamily family, GemmTile tile, size_t rows,
                 size_t channels) {
  const SmRates& sm = *std::ranges::find_if(
      kSmRates, [&](const SmRates& each) { return each.first_architecture <= gpu.architecture; });
  const double weights = tile.channels * bits_of(family.kind) / 8.0;
  const double token = operand_bytes(family);
  const double flops = family.math == Math::kFma ? sm.fma_flops
                       : tile.uses_wgmma         ? kWgmmaFlops
                                                 : sm.mma_flops;
  const double multiplying = 2.0 * tile.channels * tile.tokens / flops;
  const size_t blocks = ceil_div(rows, tile.tokens) * ceil_div(channels, tile.channels);
  const bool saturates_l2 = tile.uses_wgmma && 3 * blocks >= 2 * gpu.multiprocessors;
  const double fetching =
      (weights + token * static_cast<double>(std::min<size_t>(rows, tile.tokens))) /
      (saturates_l2 ? kSaturatedL2Bytes : sm.l2_bytes);
  // The four warps of a wgmma share one reading of operand B.
  const auto readers = [&](uint32_t warps) {
    return tile.uses_wgmma ? ceil_div(warps, 4U) : warps;
  };
  const double reading = (weights * static_cast<double>(readers(tile.token_warps)) +
                          token * tile.tokens * static_cast<double>(readers(tile.channel_warps))) /
                         kSharedBytesPerCycle;
  const double longest = std::max({multiplying, fetching, reading});
  const double not_hidden = (multiplying + fetching + reading - longest) / 4;
  return static_cast<double>(ceil_div(blocks, gpu.multiprocessors)) * (longest + not_hidden);
}

constexpr size_t kKiB = 1024;
constexpr size_t kMostResident = 6;

// The shared memory for each of so many blocks in an SM, as timed on an H100. Few blocks leave room
// for the kernel before, beside which they start to fetch.
size_t room_for(const GpuShape& gpu, GemmTile tile, size_t resident) {
  const bool is_hopper = gpu.architecture == 90;
  if (resident <= 2) return (is_hopper && resident == 1 ? 150 : 99) * kKiB;
  return tile.is_sliced() ? (is_hopper ? 210 : 96) * kKiB / resident : 74 * kKiB;
}

}  // namespace

uint32_t choose_tile(const GpuShape& gpu, GemmFamily family, uint32_t count, size_t rows,
                     size_t channels) {
  // So few rows wait only for the weights. Slices pay for more rows only where they share the work
  // of unpacking.
  const GemmTile first = tile_of(family, 0);
  const bool has_few_blocks = channels <= 2 * gpu.multiprocessors * first.channels;
  const bool is_plain = first.is_sliced() && !is_quantized(family.kind);
  if (is_plain ? rows <= 2 && has_few_blocks : rows <= first.tokens) return 0;
  const GemmTile second = tile_of(family, 1);
  if (rows <= (is_plain ? 16 : second.tokens) && second.is_for_decoding()) return 1;
  const bool has_wgmma = tile_of(family, count - 1).uses_wgmma;
  uint32_t best = 0;
  double least = INFINITY;
  for (uint32_t variant = 0; variant < count; ++variant) {
    const GemmTile tile = tile_of(family, variant);
    // A tile that is mostly padding spends power, and so clock speed, which no rate here counts.
    if (tile.tokens > std::max<size_t>(2 * rows, 32) || tile.is_sliced()) continue;
    // At every batch size timed, a wgmma tile beat the large ones that use mma.sync.
    if (has_wgmma && !tile.uses_wgmma && !tile.is_for_decoding()) continue;
    const double cycles = cycles_of(gpu, family, tile, rows, channels);
    if (cycles > least) continue;
    least = cycles;
    best = variant;
  }
  return best;
}

// L2's bandwidth is what bounds these tiles, so a pair shares the larger operand if it can.
Sharing choose_sharing(GemmTile tile, size_t token_tiles, size_t channel_tiles) {
  constexpr size_t kEnoughToWasteOne = 15;
  const bool pairs_tokens = token_tiles % 2 == 0 || token_tiles >= kEnoughToWasteOne;
  if (pairs_tokens && tile.channels > tile.tokens) return Sharing::kWeights;
  if (channel_tiles % 2 == 0) return Sharing::kActivations;
  return pairs_tokens ? Sharing::kWeights : Sharing::kNothing;
}

// The memory idles while blocks start and end, so all of a sliced tile's should run at once.
RingChoice choose_ring(const GpuShape& gpu, GemmFamily family, GemmTile tile,
                       const MatrixLayout& layout, size_t rows, size_t blocks) {
  // What an H100 reads while a matmul starts, and the most that its memory serves without delay.
  constexpr size_t kLeadBytes = 28 * kKiB * kKiB;
  constexpr size_t kMostAtOnce = 4 * kKiB * kKiB;
  const size_t resident = std::min(ceil_div(blocks, gpu.multiprocessors), kMostResident);
  const size_t room = room_for(gpu, tile, resident);

  const DecodeMemory memory(family, tile);
  const size_t strips = tile.channels / kStripChannels;
  const size_t steps = ceil_div(layout.records, tile.depth);
  const size_t strip_bytes = size_t{tile.depth} * layout.record_bytes;
  rows = std::min<size_t>(tile.is_sliced() ? rows : round_up(rows, tile.tokens / 2), tile.tokens);
  const size_t weights = tile.is_sliced() ? strip_bytes : strips * memory.strip_bytes;
  const size_t stage_bytes = round_up(weights + rows * memory.x_stride, kRowBytes);
  size_t slices = 1;
  size_t stages = std::clamp<size_t>(std::min(room / stage_bytes, steps + 1), 3, kMostDecodeStages);
  size_t bytes = stages * stage_bytes;
  if (tile.is_sliced()) {
    const size_t fitting = (room - kSlicedFixedBytes) / strips / stage_bytes;
    const size_t most = std::min<size_t>(kMostResident / resident, tile.most_slices);
    // A slice with more than one step needs two stages.
    slices = steps <= std::min(most, fitting) ? steps : std::clamp<size_t>(fitting / 2, 1, most);
    stages = std::min(std::clamp<size_t>(fitting / slices, 2, kMostDecodeStages),
                      ceil_div(steps, slices));
    bytes = kSlicedFixedBytes + strips * slices * stages * stage_bytes;
  }
  const size_t step_bytes = std::min(blocks, resident * gpu.multiprocessors) * strips * strip_bytes;
  const size_t handover = steps - std::min(steps, ceil_div(kLeadBytes, step_bytes));
  const bool is_paced = step_bytes * slices * stages > kMostAtOnce;
  // Blocks that start early crowd onto the first SMs that are free, unless they do not fit there.
  if (gpu.architecture == 90 && resident <= 2 && 2 * blocks > gpu.multiprocessors) {
    bytes = std::max(bytes, 228 * kKiB / (resident + 1));
  }
  return {{u32(rows), u32(stage_bytes), u32(stages), u32(slices), u32(handover), is_paced}, bytes};
}

}  // namespace isoline::backends::cuda
