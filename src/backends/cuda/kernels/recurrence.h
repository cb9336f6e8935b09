#pragma once

#include "backends/cuda/kernels/activation.h"

// The two ops of a Gated DeltaNet layer that carry state, with the CPU's bits. A block takes one
// chunk and one piece of the state, and a thread one column of that.
namespace isoline::backends::cuda::kernels {

struct StateTask {
  ISOLINE_DEVICE StateTask(const StateArgs& all, uint32_t index)
      : args(all),
        chunk(load(step_array<ChunkInfo>(all.step, &all.step->chunks_at) + block_x())),
        piece(load(all.pieces + index)) {}

  ISOLINE_DEVICE StateStop stop(uint32_t i) const {
    return load(step_array<StateStop>(args.step, &args.step->stops_at) + chunk.first_stop + i);
  }
  ISOLINE_DEVICE StateStop end() const { return stop(chunk.stops - 1); }
  ISOLINE_DEVICE uint32_t column() const { return piece.first_column + thread_index(); }

  // This thread's column of the state, whose elements are kWarpSize apart.
  ISOLINE_DEVICE float* column_at(StateStop where, uint32_t rows) const {
    const auto* tables = step_array<uint32_t>(args.step, &args.step->block_tables_at);
    std::byte* block =
        args.cache + load(tables + where.block_table + piece.block) * args.block_bytes;
    return reinterpret_cast<float*>(block + piece.offset) + warp_index() * rows * kWarpSize +
           lane_index();
  }

  const StateArgs& args;
  ChunkInfo chunk;
  StatePiece piece;
};

// Several blocks share a chunk's tokens. Only the first reads the history, so it may replace it.
ISOLINE_DEVICE void convolve(const ConvolutionArgs& args) {
  if (block_x() >= load(&args.state.step->chunks)) return;
  const uint32_t part = block_y() / args.state.pieces_per_head;
  const uint32_t parts = grid_y() / args.state.pieces_per_head;
  const StateTask task(args.state, block_y() % args.state.pieces_per_head);
  const uint32_t channel = task.column();
  if (channel >= args.channels) return;

  const uint32_t kept = args.length - 1;
  const StateStop end = task.end();
  const float* history = task.column_at(end, kept);
  const auto input = [&](uint32_t index) {
    if (index >= kept)
      return load(floats_of(args.x, task.chunk.first_token + index - kept) + channel);
    return task.chunk.starts_empty != 0 ? 0 : load(history + index * kWarpSize);
  };
  for (uint32_t first = part * kConvolutionTokens; first < end.length;
       first += parts * kConvolutionTokens) {
    for (uint32_t token = first; token < smaller(end.length, first + kConvolutionTokens); ++token) {
      float sum = 0;
      ISOLINE_UNROLL_BY_4
      for (uint32_t tap = 0; tap < args.length; ++tap) {
        sum = fmaf(load(args.taps + tap * args.channels + channel), input(token + tap), sum);
      }
      store_element(args.out, task.chunk.first_token + token, channel,
                    activate(ActivationFn::kSilu, sum));
    }
  }
  for (uint32_t i = 0; i < task.chunk.stops && part == 0; ++i) {
    const StateStop stop = task.stop(i);
    float* to = task.column_at(stop, kept);
    for (uint32_t row = 0; row < kept; ++row) {
      store(to + row * kWarpSize, input(stop.length + row));
    }
  }
}

// The column stays in registers while the tokens pass over it. Keys are padded with zeros to kKeys.
// In prefill a block has twice the threads, and the second half stages the tokens ahead.
template <uint32_t kKeys>
class DeltaRule {
 public:
  ISOLINE_DEVICE explicit DeltaRule(const GatedDeltaArgs& args)
      : args_(args),
        task_(args.state, block_y()),
        head_(block_y() / args.state.pieces_per_head),
        own_(thread_index() - (thread_index() >= args.columns ? args.columns : 0)),
        column_(task_.piece.first_column + own_) {}

  ISOLINE_DEVICE void run() {
    const bool advances = thread_index() < args_.columns;
    const bool stages = !advances || thread_count() == args_.columns;
    const uint32_t rows = advances && is_live() ? args_.key_size : 0;
    const float* from = task_.column_at(task_.end(), rows);
    // The warp's strip of the state comes into L2 while the kernel before this one still runs.
    if (lane_index() == 0 && rows > 0) prefetch_once(from, 4 * kWarpSize * rows);
    wait_for_earlier_kernels();
    ISOLINE_UNROLL
    for (uint32_t i = 0; i < kKeys; ++i) {
      state_[i] = i < rows && task_.chunk.starts_empty == 0 ? load(from + i * kWarpSize) : 0;
    }
    ISOLINE_NO_UNROLL
    for (uint32_t done = 0, next = 0; next < task_.chunk.stops; ++next) {
      const StateStop stop = task_.stop(next);
      ISOLINE_NO_UNROLL
      for (uint32_t count = 0; done < stop.length; done += count) {
        count = smaller(stop.length - done, +kDeltaTokens);
        if (stages) stage(task_.chunk.first_token + done, count);
        barrier();
        if (advances) advance(task_.chunk.first_token + done, count);
        buffer_ = gated_delta_shared_bytes(kKeys, args_.columns) / 2 - buffer_;
      }
      float* to = task_.column_at(stop, rows);
      ISOLINE_UNROLL
      for (uint32_t i = 0; i < kKeys; ++i) {
        if (i < rows) store(to + i * kWarpSize, state_[i]);
      }
    }
  }

 private:
  // Each of two buffers has every token's query and key, then its decay and strength, and then its
  // values.
  ISOLINE_DEVICE uint32_t query_at(uint32_t token) const { return buffer_ + 8 * kKeys * token; }
  ISOLINE_DEVICE uint32_t key_at(uint32_t token) const { return query_at(token) + 4 * kKeys; }
  ISOLINE_DEVICE uint32_t gates_at(uint32_t token) const {
    return query_at(kDeltaTokens) + 8 * token;
  }
  ISOLINE_DEVICE uint32_t value_at(uint32_t token) const {
    return gates_at(kDeltaTokens) + 4 * (token * args_.columns + own_);
  }
  ISOLINE_DEVICE bool is_live() const { return column_ < args_.value_size; }

  ISOLINE_DEVICE static const float* at(const SlicedRows& x, uint32_t row, uint32_t column) {
    return floats_of(x.rows, row) + column / x.count * x.period + x.first + column % x.count;
  }

  // Half a warp scales a query to its length, and the other half the key.
  ISOLINE_DEVICE void stage(uint32_t first, uint32_t count) const {
    const bool is_key = lane_index() >= kSumLanes;
    const uint32_t size = args_.key_size;
    const uint32_t warps = args_.columns / kWarpSize;
    const SlicedRows& heads = is_key ? args_.keys : args_.queries;
    const float* first_x = at(heads, first, head_ / args_.group * size);
    const float* values = at(args_.values, first, head_ * args_.value_size + column_);
    // All is asked for first, so that each round below finds its floats near.
    for (uint32_t token = own_ / kWarpSize; token < count; token += warps) {
      const uint32_t element = lane_index() % kSumLanes * 8;
      if (element < size) prefetch_near(first_x + token * heads.rows.stride / 4 + element);
    }
    constexpr uint32_t kBatch = 8;
    ISOLINE_NO_UNROLL
    for (uint32_t start = 0; start < count; start += kBatch) {
      float batch[kBatch] = {};
      ISOLINE_UNROLL
      for (uint32_t i = 0; i < kBatch; ++i) {
        if (is_live() && start + i < count)
          batch[i] = load(values + (start + i) * args_.values.rows.stride / 4);
      }
      ISOLINE_UNROLL
      for (uint32_t i = 0; i < kBatch; ++i) store_shared(value_at(start + i), batch[i]);
    }
    if (const uint32_t token = own_; token < count) {
      const float step =
          load(at(args_.steps, first + token, head_)) + load(args_.step_biases + head_);
      const float strength = load(at(args_.strengths, first + token, head_));
      store_shared(gates_at(token), Floats2{exp_of(softplus(step) * -load(args_.rates + head_)),
                                            activate(ActivationFn::kSigmoid, strength)});
    }
    ISOLINE_NO_UNROLL
    for (uint32_t token = own_ / kWarpSize; token < count; token += warps) {
      const float* x = first_x + token * heads.rows.stride / 4;
      float own[kKeys / kSumLanes];
      float squares = 0;
      ISOLINE_UNROLL
      for (uint32_t i = 0; i < kKeys / kSumLanes; ++i) {
        const uint32_t element = i * kSumLanes + lane_index() % kSumLanes;
        own[i] = element < size ? load(x + element) : 0;
        squares += own[i] * own[i];
      }
      const float mean = sum_of_lanes(kSumLanes, squares) / static_cast<float>(size);
      const float scale = 1 / sqrtf(mean + args_.epsilon);
      const uint32_t to = (is_key ? key_at(token) : query_at(token)) + lane_index() % kSumLanes * 4;
      ISOLINE_UNROLL
      for (uint32_t i = 0; i < kKeys / kSumLanes; ++i) {
        store_shared(to + 4 * kSumLanes * i,
                     own[i] * scale * (is_key ? args_.key_gain : args_.query_gain));
      }
    }
  }

  // One pass writes a token, reads it out, and looks up the next.
  ISOLINE_DEVICE void advance(uint32_t first, uint32_t count) {
    float recalled = 0;  // What the state, not yet decayed, holds for the key.
    ISOLINE_UNROLL
    for (uint32_t i = 0; i < kKeys; i += 4) {
      const auto key = load_shared<Floats4>(key_at(0) + 4 * i);
      ISOLINE_UNROLL
      for (uint32_t e = 0; e < 4; ++e) recalled = fmaf(key[e], state_[i + e], recalled);
    }
    ISOLINE_NO_UNROLL
    for (uint32_t token = 0; token < count; ++token) {
      const auto gates = load_shared<Floats2>(gates_at(token));
      const float decay = gates[0];
      const float change = fmaf(-decay, recalled, load_shared<float>(value_at(token))) * gates[1];
      float out = 0;
      recalled = 0;
      ISOLINE_UNROLL
      for (uint32_t i = 0; i < kKeys; i += 4) {
        const auto query = load_shared<Floats4>(query_at(token) + 4 * i);
        const auto key = load_shared<Floats4>(key_at(token) + 4 * i);
        const auto next = load_shared<Floats4>(key_at(smaller(token + 1, count - 1)) + 4 * i);
        ISOLINE_UNROLL
        for (uint32_t e = 0; e < 4; ++e) {
          float& element = state_[i + e];
          element = fmaf(key[e], change, element * decay);
          out = fmaf(query[e], element, out);
          recalled = fmaf(next[e], element, recalled);
        }
      }
      if (is_live())
        store_element(args_.out, first + token, head_ * args_.value_size + column_, out);
    }
  }

  const GatedDeltaArgs& args_;
  StateTask task_;
  uint32_t head_;
  uint32_t own_;  // The thread's number in its half.
  uint32_t column_;
  uint32_t buffer_ = 0;
  float state_[kKeys];
};

template <uint32_t kKeys>
ISOLINE_DEVICE void gated_delta(const GatedDeltaArgs& args) {
  if (block_x() >= load(&args.state.step->chunks)) return wait_for_earlier_kernels();
  DeltaRule<kKeys>(args).run();
}

}  // namespace isoline::backends::cuda::kernels
