#pragma once

#include "backends/cuda/kernels/gemm_mma.h"
#include "backends/cuda/kernels/wgmma.h"

namespace isoline::backends::cuda::kernels {

// Hopper's matmul for many tokens, with the bits of mma.sync. One warpgroup fills a ring of stages,
// and two multiply. A block goes from tile to tile, so the ring fills up during each epilogue.
template <GemmFamily kFamily, uint32_t kVariant>
class WgmmaGemm {
 public:
  ISOLINE_DEVICE explicit WgmmaGemm(const GemmArgs& args) : args_(args) {}

  ISOLINE_DEVICE void run() {
    if (thread_index() < kStages) {
      init_mbarrier(filled_at(thread_index()), kProducerWarps + kWarpgroupSize);
      init_mbarrier(emptied_at(thread_index()), kConsumers / kWarpSize);
    }
    fence_async_proxy();
    barrier();
    wait_for_earlier_kernels();
    if (warpgroup_index() < kConsumers / kWarpgroupSize) {
      take_registers<224>();
      return for_each_task([&](const Task& task) { multiply(task); });
    }
    give_up_registers<56>();
    for_each_task([&](const Task& task) { fetch(task); });
    commit_copies();
    wait_for_copies<0>();
  }

 private:
  static constexpr GemmTile kTile = tile_of(kFamily, kVariant);
  static constexpr GemmMemory kMemory{kFamily, kTile};
  static constexpr uint32_t kChannels = kTile.channels;
  static constexpr uint32_t kTokens = kTile.tokens;
  static constexpr uint32_t kStages = kMemory.stages;
  static constexpr uint32_t kStageBytes = kMemory.record_bytes;
  static constexpr uint32_t kStripBytes = kMemory.strip_bytes;
  static constexpr uint32_t kXAt = kMemory.x_at;
  static constexpr uint32_t kSlabs = kMemory.slabs;
  static constexpr uint32_t kSumsAt = kMemory.sums_at;
  static constexpr uint32_t kMbarriersAt = kMemory.tail_at;
  static constexpr uint32_t kConsumers = 2 * kWarpgroupSize;
  static constexpr uint32_t kProducerWarps = kTile.copying_warps;
  static constexpr uint32_t kParts = kChannels / 128;  // Each is 64 channels of a warpgroup's.
  static constexpr uint32_t kOctets = kTokens / 8;
  static constexpr bool kIsFp8 = kFamily.kind == WeightKind::kE4m3;
  static constexpr DType kType = operand_type(kFamily);
  static_assert(kStages >= 3 && kXAt % 1024 == 0 && kStageBytes % 1024 == 0);
  static_assert(kMemory.bytes <= 227 * 1024 && (!kIsFp8 || kParts == 1));

  using Task = GemmTask<kChannels>;
  using Sums = Floats4[kParts][kOctets];

  // A *turn* is the filling or the use of one stage, counted over all of the block's tiles.
  ISOLINE_DEVICE static uint32_t filled_at(uint32_t turn) {
    return kMbarriersAt + 16 * (turn % kStages);
  }
  ISOLINE_DEVICE static uint32_t emptied_at(uint32_t turn) { return filled_at(turn) + 8; }
  ISOLINE_DEVICE uint32_t stage_at() const { return turn_ % kStages * kStageBytes; }
  ISOLINE_DEVICE uint32_t parity() const { return turn_ / kStages % 2; }

  template <typename Run>
  ISOLINE_DEVICE void for_each_task(Run run) const {
    ISOLINE_NO_UNROLL
    for (uint32_t i = block_x(); i < args_.grid_x * args_.grid_y; i += grid_x()) {
      for_each_tile<kChannels, kTokens>(args_, i % args_.grid_x, i / args_.grid_x,
                                        [&](const auto& locate) { run(locate()); });
    }
  }

  // Weights come by bulk copies. Activations need gathering and swizzling, so threads copy them.
  ISOLINE_DEVICE void fetch(const Task& task) {
    constexpr uint32_t kOwnStrips = Task::kStrips / kProducerWarps;
    constexpr uint32_t kRowsAtOnce = kWarpgroupSize / 8;
    const uint32_t first_strip = warp_index() % kProducerWarps * kOwnStrips;
    const uint32_t strips =
        smaller(task.strips() - smaller(first_strip, task.strips()), +kOwnStrips);
    const uint32_t strip = first_strip + lane_index();
    const std::byte* weights = task.strip(strip);
    const uint32_t bytes = args_.layout.record_bytes;
    const uint32_t first_token = thread_index() % kWarpgroupSize / 8;
    const uint32_t piece = thread_index() % 8;
    uint32_t rows[kTokens / kRowsAtOnce];
    ISOLINE_UNROLL
    for (uint32_t i = 0; i < kTokens / kRowsAtOnce; ++i) {
      const uint32_t token = first_token + i * kRowsAtOnce;
      rows[i] = token < task.tokens() ? task.input_row(token) : kNoIndex;
    }

    ISOLINE_NO_UNROLL
    for (uint32_t record = 0; record < args_.layout.records; ++record, ++turn_) {
      wait_for_phase(emptied_at(turn_), parity() ^ 1U);
      arrive_expecting(filled_at(turn_), strips * bytes);
      if (lane_index() < strips) {
        copy_bulk(stage_at() + strip * kStripBytes, weights + record * bytes, bytes,
                  filled_at(turn_));
      }
      ISOLINE_UNROLL
      for (uint32_t i = 0; i < kSlabs * kTokens / kRowsAtOnce; ++i) {
        const uint32_t row = rows[i % (kTokens / kRowsAtOnce)];
        const uint32_t slab = i * kRowsAtOnce / kTokens;
        if (row == kNoIndex) continue;
        fetch_piece_of_x(
            args_, row, (record * kSlabs + slab) * kRowBytes + 16 * piece,
            stage_at() + kXAt + swizzled(first_token, piece) + i * kRowsAtOnce * kRowBytes);
      }
      arrive_after_copies(filled_at(turn_));
    }
  }

  ISOLINE_DEVICE void wait_for_stage() const {
    wait_for_phase(filled_at(turn_), parity());
    fence_async_proxy();
  }

  ISOLINE_DEVICE static uint32_t own_strip(uint32_t part) {
    return (warpgroup_index() * kParts + part) * 4 + warp_index() % 4;
  }

  ISOLINE_DEVICE void multiply(const Task& task) {
    Sums sums = {};
    if constexpr (kIsFp8) {
      add_fp8(sums[0]);
    } else {
      add_plain(sums);
    }
    const uint32_t channel = own_strip(0) * kStripChannels + lane_index() / 4;
    ISOLINE_UNROLL
    for (uint32_t first = 0; first < kTokens; first += kWgmmaEpilogueTokens) {
      if (first >= task.tokens()) break;
      barrier_among(kConsumers);
      ISOLINE_UNROLL
      for (uint32_t i = 0; i < kParts * kWgmmaEpilogueTokens / 2; ++i) {
        const uint32_t e = i % 4;
        const uint32_t part = i / 4 % kParts;
        const uint32_t octet = i / 4 / kParts;
        const uint32_t token = octet * 8 + lane_index() % 4 * 2 + e % 2;
        store_shared(kSumsAt + Task::sum_at(token, channel + part * 64 + e / 2 * 8),
                     sums[part][first / 8 + octet][e]);
      }
      barrier_among(kConsumers);
      task.template finish<kWgmmaEpilogueTokens, kConsumers>(kSumsAt, first);
    }
  }

  // A stage's wgmmas start before those of the stage before it have ended.
  ISOLINE_DEVICE void add_plain(Sums& sums) {
    const uint32_t strips = warpgroup_index() * kParts * 4 * kStripBytes;
    pin(sums);
    ISOLINE_NO_UNROLL
    for (uint32_t record = 0; record < args_.layout.records; ++record, ++turn_) {
      const uint64_t weights = descriptor_of(stage_at() + strips);
      const uint64_t x = descriptor_of(stage_at() + kXAt);
      wait_for_stage();
      begin_wgmmas();
      ISOLINE_UNROLL
      for (uint32_t i = 0; i < 4 * kParts; ++i) {
        const uint32_t part = i % kParts;
        const uint32_t along = i / kParts * 32;
        wgmma<kType>(sums[part], advanced(weights, part * 4 * kStripBytes + along),
                     advanced(x, along));
      }
      commit_wgmmas();
      wait_for_wgmmas<1>();
      if (record > 0) arrive(emptied_at(turn_ - 1));
    }
    wait_for_wgmmas<0>();
    pin(sums);
    arrive(emptied_at(turn_ - 1));
  }

  // Groups are whole records here. One warpgroup widens and scales while the other multiplies.
  ISOLINE_DEVICE void add_fp8(Floats4 (&sums)[kOctets]) {
    constexpr uint32_t kBlocks = record_blocks(WeightKind::kE4m3);
    const MatrixLayout& layout = args_.layout;
    const uint32_t strip = own_strip(0) * kStripBytes;
    Floats4 group_sums[kOctets] = {};
    GroupCounter groups;
    ISOLINE_NO_UNROLL
    for (uint32_t record = 0; record < layout.records; ++record, ++turn_) {
      wait_for_stage();
      Words4 weights[2 * kBlocks];
      ISOLINE_UNROLL
      for (uint32_t block = 0; block < kBlocks; ++block) {
        const Words4 codes = load_a_fragment(stage_at() + strip, 2 * block);
        weights[2 * block] = widen_e4m3<kType>(codes[0], codes[1]);
        weights[2 * block + 1] = widen_e4m3<kType>(codes[2], codes[3]);
      }
      const Floats2 scales =
          load_scales(layout, layout.scale_type, stage_at() + strip, 0, lane_index() / 4);
      const uint64_t x = descriptor_of(stage_at() + kXAt);
      const auto issue = [&] {
        ISOLINE_UNROLL
        for (uint32_t i = 0; i < 2 * kBlocks; ++i) {
          wgmma<kType, false>(group_sums, weights[i],
                              advanced(x, i / 4 * kTokens * kRowBytes + i % 4 * 32));
        }
      };
      complete_wgmmas(issue, group_sums, weights);
      arrive(emptied_at(turn_));

      if (!groups.ends_group(layout, kBlocks)) continue;
      constexpr float kGain = scale_gain(WeightKind::kE4m3);
      ISOLINE_UNROLL
      for (uint32_t i = 0; i < 4 * kOctets; ++i) {
        sums[i / 4][i % 4] += group_sums[i / 4][i % 4] * (scales[i % 4 / 2] * kGain);
        group_sums[i / 4][i % 4] = 0;
      }
    }
  }

  const GemmArgs& args_;
  uint32_t turn_ = 0;
};

template <GemmFamily kFamily, uint32_t kVariant>
ISOLINE_DEVICE void gemm_by_wgmma(const GemmArgs& args) {
  WgmmaGemm<kFamily, kVariant>(args).run();
}

}  // namespace isoline::backends::cuda::kernels
