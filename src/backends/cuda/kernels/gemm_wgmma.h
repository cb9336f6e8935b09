#pragma once

#include "backends/cuda/kernels/activation.h"
#include "backends/cuda/kernels/gemm_ring.h"

// Hopper's matmul of 16-bit weights by many tokens, with the bits of mma.sync.
namespace isoline::backends::cuda::kernels {

// Here tokens are operand A, 64 to a warpgroup, and the weights operand B. That
// reads the least shared memory, and leaves the sums in registers as they are to be stored.
template <GemmFamily kFamily, uint32_t kVariant>
class PlainWgmmaGemm {
 public:
  ISOLINE_DEVICE explicit PlainWgmmaGemm(const RingArgs& args) : args_(args.gemm), ring_(args) {}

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
    for (uint32_t record = 0; record < records; record += Ring::kDepth) {
      const uint32_t stage = ring_.take_stage();
      const uint64_t weights = descriptor_of(stage);
      const uint64_t x = descriptor_of(stage + tokens);
      begin_wgmmas();
      ISOLINE_UNROLL
      for (uint32_t step = 0; step < 4 * Ring::kDepth; ++step) {
        const uint32_t along = step / 4 * Ring::kRecordBytes + step % 4 * 32;
        wgmma<kType>(sums, advanced(x, along), advanced(weights, along));
      }
      commit_wgmmas();
      wait_for_wgmmas<1>();
      if (record > 0) ring_.return_stage();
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

}  // namespace isoline::backends::cuda::kernels
