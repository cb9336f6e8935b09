#pragma once

#include "backends/cuda/kernels/gemm_mma.h"
#include "backends/cuda/kernels/gemm_ring.h"

// Hopper's matmuls for many tokens, with the bits of mma.sync.
namespace isoline::backends::cuda::kernels {

template <uint32_t kCount>
ISOLINE_DEVICE void activate_all(ActivationFn fn, Floats4 (&y)[kCount]) {
  if (fn == ActivationFn::kIdentity) return;
  if (fn == ActivationFn::kSilu) {
    ISOLINE_UNROLL
    for (uint32_t i = 0; i < 4 * kCount; ++i) {
      y[i / 4][i % 4] = activate(ActivationFn::kSilu, y[i / 4][i % 4]);
    }
    return;
  }
  // The quads go round, since registers cannot be indexed and the code would be long.
  ISOLINE_NO_UNROLL
  for (uint32_t turn = 0; turn < kCount; ++turn) {
    const Floats4 first = y[0];
    ISOLINE_UNROLL
    for (uint32_t i = 1; i < kCount; ++i) y[i - 1] = y[i];
    ISOLINE_UNROLL
    for (uint32_t e = 0; e < 4; ++e) y[kCount - 1][e] = activate(fn, first[e]);
  }
}

// For 16-bit weights. Here tokens are operand A, 64 to a warpgroup, and the weights operand B. That
// reads the least shared memory, and leaves the sums in registers as they are to be stored.
template <GemmFamily kFamily, uint32_t kVariant>
class PlainWgmmaGemm {
 public:
  ISOLINE_DEVICE explicit PlainWgmmaGemm(const GemmArgs& args) : args_(args), ring_(args) {}

  ISOLINE_DEVICE void run() {
    ring_.run([&](const Task& task) {
      Sums sums = {};
      multiply(sums);
      finish(task, sums);
    });
  }

 private:
  using Ring = GemmRing<kFamily, kVariant>;
  using Task = typename Ring::Task;
  using Sums = Floats4[Ring::kChannels / 8];
  static constexpr DType kType = operand_type(kFamily);
  // The epilogue takes so many pairs of strips at a time.
  static constexpr uint32_t kPairs = Task::kStrips >= 4 ? 2 : 1;
  // A quad of channels in one strip of each pair, for each of the thread's two tokens.
  using Quads = Floats4[2 * kPairs];

  // A stage's wgmmas start before those of the stage before it have ended.
  ISOLINE_DEVICE void multiply(Sums& sums) {
    const uint32_t records = args_.layout.records;
    const uint32_t tokens = Ring::kXAt + warpgroup_index() * 64 * kRowBytes;
    pin(sums);
    ISOLINE_NO_UNROLL
    for (uint32_t record = 0, at = 0; record < records; ++record) {
      const bool starts_stage = record % Ring::kDepth == 0;
      at = starts_stage ? ring_.take_stage() : at + Ring::kRecordBytes;
      const uint64_t weights = descriptor_of(at);
      begin_wgmmas();
      ISOLINE_UNROLL
      for (uint32_t along = 0; along < kRowBytes; along += 32) {
        wgmma<kType>(sums, advanced(weights, tokens + along), advanced(weights, along));
      }
      commit_wgmmas();
      wait_for_wgmmas<1>();
      if (starts_stage && record > 0) ring_.return_stage();
    }
    wait_for_wgmmas<0>();
    pin(sums);
    ring_.return_stage();
  }

  // Neighbouring lanes trade, so that each has four neighbouring channels of the strip.
  ISOLINE_DEVICE static void take_quads(const Sums& sums, uint32_t parity, Quads& quads) {
    const bool is_odd = lane_index() % 2 != 0;
    ISOLINE_UNROLL
    for (uint32_t i = 0; i < 4 * kPairs; ++i) {
      const uint32_t octet = 4 * (i / 4) + 2 * parity;
      const float left = sums[octet][i % 4];
      const float right = sums[octet + 1][i % 4];
      const float traded = shuffle_xor(is_odd ? left : right, 1);
      quads[i / 2][i % 2] = is_odd ? traded : left;
      quads[i / 2][i % 2 + 2] = is_odd ? right : traded;
    }
  }

  ISOLINE_DEVICE void finish(const Task& task, Sums& sums) const {
    const uint32_t token = warp_index() * 16 + lane_index() / 4;
    if (warp_index() * 16 >= task.tokens()) return;
    const Words2 picks{task.stored_pick(token), task.stored_pick(token + 8)};
    ISOLINE_NO_UNROLL
    for (uint32_t first = 0; first < task.strips(); first += 2 * kPairs) {
      Quads even;
      Quads odd;
      take_quads(sums, 0, even);
      take_quads(sums, 1, odd);
      if (args_.is_gated) {
        finish_gated(task, picks, first, even, odd);
      } else {
        finish_plain(task, picks, first, even, odd);
      }
      ISOLINE_UNROLL
      for (uint32_t i = 4 * kPairs; i < Ring::kChannels / 8; ++i) sums[i - 4 * kPairs] = sums[i];
    }
  }

  // Calls use(i, pick, channel) for the quads that exist, of the strips from `first` on.
  template <typename Use>
  ISOLINE_DEVICE static void for_each_quad(const Task& task, Words2 picks, uint32_t first,
                                           Use use) {
    const uint32_t own = lane_index() % 2 * 8 + lane_index() % 4 / 2 * 4;
    ISOLINE_UNROLL
    for (uint32_t i = 0; i < 2 * kPairs; ++i) {
      const uint32_t strip = first + i / 2 * 2;
      if (strip < task.strips() && picks[i % 2] != kNoIndex) {
        use(i, picks[i % 2], task.first_channel(strip) + own);
      }
    }
  }

  // Without a bias, adding -0 flushes subnormals as the other tiles do.
  ISOLINE_DEVICE static void add_bias(const Task& task, Words2 picks, uint32_t first, Quads& y) {
    if (const float* bias = task.bias(first)) {
      return for_each_quad(task, picks, first, [&](uint32_t i, uint32_t, uint32_t channel) {
        y[i] = plus(y[i], load_as<Floats4>(bias + channel));
      });
    }
    ISOLINE_UNROLL
    for (Floats4& quad : y) quad = plus(quad, Floats4{-0.0F, -0.0F, -0.0F, -0.0F});
  }

  ISOLINE_DEVICE static void load_quads(const Task& task, Words2 picks, uint32_t first,
                                        const Rows& rows, Quads& quads) {
    for_each_quad(task, picks, first, [&](uint32_t i, uint32_t pick, uint32_t channel) {
      quads[i] = load_as<Floats4>(floats_of(rows, pick) + channel);
    });
  }

  ISOLINE_DEVICE static void store_quads(const Task& task, Words2 picks, uint32_t first,
                                         const Quads& y) {
    with_constant_type(task.out(), [&](const Rows& out) {
      for_each_quad(task, picks, first, [&](uint32_t i, uint32_t pick, uint32_t channel) {
        store_elements(out, pick, channel, y[i]);
      });
    });
  }

  ISOLINE_DEVICE void finish_gated(const Task& task, Words2 picks, uint32_t first, Quads& gate,
                                   Quads& up) const {
    add_bias(task, picks, first, gate);
    add_bias(task, picks, first + 1, up);
    activate_all(args_.fn, gate);
    ISOLINE_UNROLL
    for (uint32_t i = 0; i < 2 * kPairs; ++i) gate[i] = times(gate[i], up[i]);
    store_quads(task, picks, first, gate);
  }

  ISOLINE_DEVICE void finish_plain(const Task& task, Words2 picks, uint32_t first, Quads& even,
                                   Quads& odd) const {
    const auto join_with = [&](const Rows& rows, auto join) {
      if (rows.data == nullptr) return;
      Quads others[2] = {};
      load_quads(task, picks, first, rows, others[0]);
      load_quads(task, picks, first + 1, rows, others[1]);
      ISOLINE_UNROLL
      for (uint32_t i = 0; i < 2 * kPairs; ++i) {
        even[i] = join(even[i], others[0][i]);
        odd[i] = join(odd[i], others[1][i]);
      }
    };
    add_bias(task, picks, first, even);
    add_bias(task, picks, first + 1, odd);
    activate_all(args_.fn, even);
    activate_all(args_.fn, odd);
    join_with(args_.multiplier, [](const Floats4& a, const Floats4& b) { return times(a, b); });
    join_with(args_.residual, [](const Floats4& a, const Floats4& b) { return plus(a, b); });
    store_quads(task, picks, first, even);
    store_quads(task, picks, first + 1, odd);
  }

  const GemmArgs& args_;
  Ring ring_;
};

// FP8 weights are widened in registers, so they are operand A, 64 channels to a warpgroup. Groups
// are whole records here. One warpgroup widens and scales while the other multiplies.
template <GemmFamily kFamily, uint32_t kVariant>
class Fp8WgmmaGemm {
 public:
  ISOLINE_DEVICE explicit Fp8WgmmaGemm(const GemmArgs& args) : args_(args), ring_(args) {}

  ISOLINE_DEVICE void run() {
    ring_.run([&](const Task& task) {
      Sums sums = {};
      multiply(sums);
      finish(task, sums);
    });
  }

 private:
  using Ring = GemmRing<kFamily, kVariant>;
  using Task = typename Ring::Task;
  static constexpr uint32_t kOctets = Ring::kTokens / 8;
  using Sums = Floats4[kOctets];
  static constexpr DType kType = operand_type(kFamily);
  static constexpr uint32_t kSumsAt = Ring::kMemory.sums_at;
  static constexpr uint32_t kBlocks = record_blocks(WeightKind::kE4m3);
  static_assert(Ring::kDepth == 1 && Task::kStrips * kWarpSize == Ring::kConsumers);

  ISOLINE_DEVICE void multiply(Sums& sums) {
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
      const Floats2 scales = load_scales(layout, layout.scale_type, strip, 0, lane_index() / 4);
      const uint64_t x = descriptor_of(stage + Ring::kXAt);
      const auto issue = [&] {
        ISOLINE_UNROLL
        for (uint32_t i = 0; i < 2 * kBlocks; ++i) {
          wgmma<kType, false>(group_sums, weights[i],
                              advanced(x, i / 4 * Ring::kTokens * kRowBytes + i % 4 * 32));
        }
      };
      complete_wgmmas(issue, group_sums, weights);
      ring_.return_stage();

      if (!groups.ends_group(layout, kBlocks)) continue;
      constexpr float kGain = scale_gain(WeightKind::kE4m3);
      ISOLINE_UNROLL
      for (uint32_t i = 0; i < 4 * kOctets; ++i) {
        sums[i / 4][i % 4] += group_sums[i / 4][i % 4] * (scales[i % 4 / 2] * kGain);
        group_sums[i / 4][i % 4] = 0;
      }
    }
  }

  ISOLINE_DEVICE static void finish(const Task& task, const Sums& sums) {
    const uint32_t channel = warp_index() * kStripChannels + lane_index() / 4;
    ISOLINE_UNROLL
    for (uint32_t first = 0; first < Ring::kTokens; first += kWgmmaEpilogueTokens) {
      if (first >= task.tokens()) break;
      barrier_among(Ring::kConsumers);
      ISOLINE_UNROLL
      for (uint32_t i = 0; i < kWgmmaEpilogueTokens / 2; ++i) {
        const uint32_t token = i / 4 * 8 + lane_index() % 4 * 2 + i % 2;
        store_shared(kSumsAt + Task::sum_at(token, channel + i % 4 / 2 * 8),
                     sums[first / 8 + i / 4][i % 4]);
      }
      barrier_among(Ring::kConsumers);
      task.template finish<kWgmmaEpilogueTokens, Ring::kConsumers>(kSumsAt, first);
    }
  }

  const GemmArgs& args_;
  Ring ring_;
};

template <GemmFamily kFamily, uint32_t kVariant>
ISOLINE_DEVICE void gemm_by_wgmma(const GemmArgs& args) {
  std::conditional_t<is_quantized(kFamily.kind), Fp8WgmmaGemm<kFamily, kVariant>,
                     PlainWgmmaGemm<kFamily, kVariant>>(args)
      .run();
}

}  // namespace isoline::backends::cuda::kernels
