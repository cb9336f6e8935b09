#include "backends/cuda/tile_choice.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "base/arithmetic.h"

namespace isoline::backends::cuda {
namespace {

// What one SM does in a cycle. These follow from NVIDIA's published rates and have not been timed;
// the `tiles` stage of scripts/gpu-check shows where a row chooses badly.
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
  const double fetching =
      (weights + token * static_cast<double>(std::min<size_t>(rows, tile.tokens))) / sm.l2_bytes;
  // The four warps of a wgmma share one reading of operand B.
  const auto readers = [&](uint32_t warps) {
    return tile.uses_wgmma ? ceil_div(warps, 4U) : warps;
  };
  const double reading = (weights * static_cast<double>(readers(tile.token_warps)) +
                          token * tile.tokens * static_cast<double>(readers(tile.channel_warps))) /
                         kSharedBytesPerCycle;
  const size_t blocks = ceil_div(rows, tile.tokens) * ceil_div(channels, tile.channels);
  const double longest = std::max({multiplying, fetching, reading});
  const double not_hidden = (multiplying + fetching + reading - longest) / 4;
  return static_cast<double>(ceil_div(blocks, gpu.multiprocessors)) * (longest + not_hidden);
}

}  // namespace

uint32_t choose_tile(const GpuShape& gpu, GemmFamily family, uint32_t count, size_t rows,
                     size_t channels) {
  // So few rows wait only for the weights, and the first tile has the most of them in flight.
  if (rows <= tile_of(family, 0).tokens) return 0;
  uint32_t best = 0;
  double least = INFINITY;
  for (uint32_t variant = 0; variant < count; ++variant) {
    const GemmTile tile = tile_of(family, variant);
    // A tile that is mostly padding spends power, and so clock speed, which no rate here counts.
    if (tile.tokens > std::max<size_t>(2 * rows, 32)) continue;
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

size_t shared_bytes_of(GemmFamily family, GemmTile tile, const DecodeRing& ring) {
  if (!tile.is_for_decoding()) return GemmMemory(family, tile).bytes;
  const size_t bytes = size_t{ring.stages} * ring.stage_bytes;
  return tile.is_sliced() ? kSlicedFixedBytes + bytes * tile.channel_warps * ring.slices : bytes;
}

// The memory idles while blocks start and end, so all of a sliced tile's should run at once. They
// leave half of the SM's shared memory to the next kernel, which fetches its first weights meanwhile.
DecodeRing choose_ring(const GpuShape& gpu, GemmFamily family, GemmTile tile,
                       const MatrixLayout& layout, size_t rows, size_t blocks) {
  constexpr size_t kMostInABlock = size_t{99} << 10U;  // The least that any of the GPUs allows.
  size_t warps = 12;
  size_t room = size_t{gpu.architecture == 90 ? 112U : 96U} << 10U;
  const DecodeMemory memory(family, tile);
  const size_t steps = ceil_div(layout.records, tile.depth);
  const size_t in_an_sm = ceil_div(blocks, gpu.multiprocessors);
  const auto narrow = [](size_t count) { return static_cast<uint32_t>(count); };
  DecodeRing ring{.rows = narrow(std::min<size_t>(rows, tile.tokens))};
  if (!tile.is_sliced()) {
    ring.rows = narrow(round_up(ring.rows, tile.tokens / 2));
    ring.stage_bytes = tile.channels / kStripChannels * memory.strip_bytes + ring.rows * memory.x_stride;
    size_t own = in_an_sm > 2 ? 2 * room / 3 : kMostInABlock;
    ring.stages = narrow(std::clamp<size_t>(std::min(own / ring.stage_bytes, steps + 1), 3, kMostDecodeStages));
    return ring;
  }
  ring.stage_bytes = tile.depth * layout.record_bytes + ring.rows * memory.x_stride;
  const size_t resident = std::min<size_t>(in_an_sm, 6);
  const size_t own = std::min(room / resident, kMostInABlock - kSlicedFixedBytes);
  const size_t fitting = own / tile.channel_warps / ring.stage_bytes;  // Stages, for each strip.
  const size_t wanted = std::min({warps / tile.channel_warps / resident, size_t{tile.most_slices},
                                  steps, steps <= fitting ? steps : fitting / 2});
  ring.slices = narrow(std::max<size_t>(wanted, 1));
  ring.stages = narrow(std::min(std::clamp<size_t>(fitting / ring.slices, 2, kMostDecodeStages),
                                ceil_div(steps, ring.slices)));
  return ring;
}

}  // namespace isoline::backends::cuda
