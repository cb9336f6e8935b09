#pragma once

#include "backends/cuda/kernels/gemm_mma.h"
#include "backends/cuda/kernels/gemm_ring.h"
#include "backends/cuda/kernels/gemm_super_blocks.h"

// Hopper's matmul of FP8 or integer weights by many tokens, with the bits of mma.sync.
namespace isoline::backends::cuda::kernels {

// The weights are unpacked in registers, so they are operand A, 64 channels to a warpgroup. One
// warpgroup unpacks and scales while another multiplies. FP8's groups are whole records here.
template <GemmFamily kFamily, uint32_t kVariant>
class QuantizedWgmmaGemm {
 public:
  ISOLINE_DEVICE explicit QuantizedWgmmaGemm(const RingArgs& args)
      : args_(args.gemm), ring_(args) {}

  ISOLINE_DEVICE void run() {
    ring_.run([&](const Task& task) {
      Sums sums = {};
      if constexpr (takes_integers(kFamily.kind)) {
        multiply_integers(sums);
      } else {
        multiply_floats(sums);
      }
      finish(task, sums);
    });
  }

 private:
  using Ring = GemmRing<kFamily, kVariant>;
  using Task = typename Ring::Task;
  static constexpr uint32_t kOctets = Ring::kTokens / 8;
  using Sums = Floats4[kOctets];
  static constexpr uint32_t kSumsAt = Ring::kMemory.sums_at;
  static constexpr uint32_t kBlocks = record_blocks(kFamily.kind);
  static_assert(Ring::kDepth == 1 && Task::kStrips * kWarpSize == Ring::kConsumers);

  // Of the activations from so many times 32 bytes on.
  ISOLINE_DEVICE static uint64_t tokens_at(uint32_t stage, uint32_t step) {
    return advanced(descriptor_of(stage + Ring::kXAt),
                    step / 4 * Ring::kTokens * kRowBytes + step % 4 * 32);
  }

  ISOLINE_DEVICE void multiply_floats(Sums& sums) {
    constexpr DType kType = operand_type(kFamily);
    const MatrixLayout& layout = args_.layout;
    Sums group_sums = {};
    GroupCounter groups;
    ISOLINE_NO_UNROLL
    for (uint32_t record = 0; record < layout.records; ++record) {
      const uint32_t stage = ring_.take_stage();
      const uint32_t strip = stage + warp_index() * Ring::kStripBytes;
      Words4 weights[2 * kBlocks];
      ISOLINE_UNROLL
      for (uint32_t block = 0; block < kBlocks; ++block) {
        const Words4 codes = load_a_fragment(strip, 2 * block);
        weights[2 * block] = widen_e4m3<kType>(codes[0], codes[1]);
        weights[2 * block + 1] = widen_e4m3<kType>(codes[2], codes[3]);
      }
      Floats2 scales{};
      bool ends_group = false;
      const auto issue = [&] {
        ISOLINE_UNROLL
        for (uint32_t i = 0; i < 2 * kBlocks; ++i) {
          wgmma<kType, false>(group_sums, weights[i], tokens_at(stage, i));
        }
      };
      const auto read_scales = [&] {
        ends_group = groups.ends_group(layout, kBlocks);
        if (ends_group) scales = load_scales(layout, layout.scale_type, strip, 0, lane_index() / 4);
      };
      overlap_wgmmas(issue, read_scales, group_sums, weights);
      ring_.return_stage();

      if (!ends_group) continue;
      constexpr float kGain = scale_gain(WeightKind::kE4m3);
      ISOLINE_UNROLL
      for (uint32_t i = 0; i < 4 * kOctets; ++i) {
        sums[i / 4][i % 4] += group_sums[i / 4][i % 4] * (scales[i % 4 / 2] * kGain);
        group_sums[i / 4][i % 4] = 0;
      }
    }
  }

  ISOLINE_DEVICE void multiply_integers(Sums& sums) {
    using Format = SuperBlocks<kFamily>;
    constexpr uint32_t kAtOnce = std::min(kBlocks, Format::kBlocks);
    const MatrixLayout& layout = args_.layout;
    Words4 dots[kOctets] = {};
    ISOLINE_NO_UNROLL
    for (uint32_t record = 0; record < layout.records; ++record) {
      const uint32_t stage = ring_.take_stage();
      const uint32_t strip = stage + warp_index() * Ring::kStripBytes;
      // A super-block of bytes is two records.
      const bool goes_on = Format::kIsInt8 && record % 2 == 1;
      ISOLINE_UNROLL
      for (uint32_t first = 0; first < kBlocks; first += kAtOnce) {
        Words4 weights[kAtOnce];
        ISOLINE_UNROLL
        for (uint32_t i = 0; i < kAtOnce; i += 2) {
          Format::unpack(layout, strip, first + i, weights[i], weights[i + 1]);
        }
        typename Format::Scales scales;
        const auto issue = [&] {
          ISOLINE_UNROLL
          for (uint32_t i = 0; i < kAtOnce; ++i) {
            wgmma_bytes(dots, weights[i], tokens_at(stage, first + i), i > 0 || goes_on);
          }
        };
        overlap_wgmmas(issue, [&] { scales = {layout, strip, first}; }, dots, weights);
        if (Format::kIsInt8 && !goes_on && record + 1 < layout.records) continue;
        const uint32_t tokens = stage + Ring::block_scale_at(lane_index() % 4 * 2, first / kAtOnce);
        ISOLINE_UNROLL
        for (uint32_t i = 0; i < 2 * kOctets; ++i) {
          const auto token = load_shared<Words2>(tokens + 16 * (i / 2 * 8 + i % 2));
          ISOLINE_UNROLL
          for (uint32_t e = i % 2; e < 4; e += 2) {
            const Floats2 term = scales.term_of(dots[i / 2][e], e / 2, token);
            sums[i / 2][e] = fmaf(term[0], term[1], sums[i / 2][e]);
          }
        }
      }
      ring_.return_stage();
    }
  }

  ISOLINE_DEVICE void finish(const Task& task, Sums& sums) const {
    constexpr uint32_t kStaged = kWgmmaEpilogueTokens / 8;
    const uint32_t at = ring_.origin() + kSumsAt;
    const uint32_t channel = warp_index() * kStripChannels + lane_index() / 4;
    ISOLINE_NO_UNROLL
    for (uint32_t first = 0; first < task.tokens(); first += kWgmmaEpilogueTokens) {
      barrier_among(Ring::kConsumers);
      ISOLINE_UNROLL
      for (uint32_t i = 0; i < 4 * kStaged; ++i) {
        const uint32_t token = i / 4 * 8 + lane_index() % 4 * 2 + i % 2;
        store_shared(at + Task::sum_at(token, channel + i % 4 / 2 * 8), sums[i / 4][i % 4]);
      }
      ISOLINE_UNROLL
      for (uint32_t i = kStaged; i < kOctets; ++i) sums[i - kStaged] = sums[i];
      barrier_among(Ring::kConsumers);
      finish_tile<kWgmmaEpilogueTokens, Ring::kConsumers>(args_, task, at, first);
    }
  }

  const GemmArgs& args_;
  Ring ring_;
};

}  // namespace isoline::backends::cuda::kernels
