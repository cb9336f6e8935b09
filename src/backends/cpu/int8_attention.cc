#include <algorithm>
#include <cstring>

#include "backends/cpu/cache_attention.h"

namespace isoline::backends::cpu {
namespace {

// Over an int8 cache, with both matmuls in integers; see backends/interface/int8_cache.h.
class Int8Attention final : public CacheAttention {
 public:
  Int8Attention(const AttentionInputs& inputs, const Resources& resources, ScratchLayout& layout)
      : queries_(inputs.queries),
        keys_(inputs.keys),
        values_(inputs.values),
        query_scale_(inputs.scale),
        kernels_(resources.kernels),
        scratch_(resources.thread_scratch),
        head_size_(inputs.cache.head_size),
        runs_(ceil_div(head_size_, kRunLength)),
        at_{.heads = layout.add<float>(kHeadsAtOnce * runs_ * kRunLength),
            .codes = layout.add<ActivationRun>(std::max(inputs.most_rows, kBlockTokens) * runs_),
            .weights = layout.add<ActivationRun>(inputs.most_rows * kSegmentBlocks)} {}

  size_t score_unit() const override { return kBlockTokens; }

  void write(HeadRows rows, const PagedKvCache::Head& block, size_t slot,
             size_t thread) const override {
    const size_t count = rows.count();
    const auto* codes = scratch_.at<ActivationRun>(thread, at_.codes);
    const auto write_scales = [&](std::byte* half) {
      for (size_t i = 0; i < count; ++i)
        std::memcpy(half + code_bytes() + (slot + i) * sizeof(float), &codes[i].scale,
                    sizeof(float));
    };
    quantize(keys_, rows, 1, RunKind::kCached, thread);
    write_scales(block.keys.data);
    for (size_t run = 0; run < runs_; ++run) {
      for (size_t i = 0; i < count; ++i)
        write_key(codes[run * count + i], slot + i, block.keys.data + run * kRunBytes);
    }
    quantize(values_, rows, 1, RunKind::kCached, thread);
    write_scales(block.values.data);
    for (size_t run = 0; run < runs_; ++run) {
      for (size_t i = 0; i < count; ++i)
        write_value(codes[run * count + i], slot + i, block.values.data + run * kRunBytes);
    }
  }

  void load_queries(HeadRows rows, size_t thread) const override {
    quantize(queries_, rows, query_scale_, RunKind::kQueries, thread);
  }

  void score(const Segment& segment, const Segment& next, size_t rows, float* scores,
             size_t thread) const override {
    for (size_t i = 0; i < segment.count; ++i) {
      const Segment::Block& upcoming = segment.after(i, next);
      prefetch_scales(upcoming.keys);
      prefetch_scales(upcoming.values);
      kernels_.multiply_runs({.x = scratch_.at<ActivationRun>(thread, at_.codes),
                              .rows = rows,
                              .runs = runs_,
                              .panel = segment.blocks[i].keys,
                              .scales = scales_of(segment.blocks[i].keys),
                              .sums = scores + i * kBlockTokens,
                              .sums_stride = kScoreStride,
                              .prefetch_next = upcoming.keys});
    }
  }

  void weigh_values(const Segment& segment, const Segment& next, size_t rows, float* scores,
                    Partial out, size_t thread) const override {
    kernels_.softmax({.rows = rows,
                      .scores = scores,
                      .stride = kScoreStride,
                      .count = segment.count * kBlockTokens,
                      .scale = 1,
                      .out = as_floats(scores),
                      .out_stride = kScoreStride * sizeof(float),
                      .softmax = out.softmax});
    auto* weights = scratch_.at<ActivationRun>(thread, at_.weights);
    for (size_t i = 0; i < segment.count; ++i) {
      kernels_.quantize_runs({.kind = RunKind::kWeights,
                              .x = scores + i * kBlockTokens,
                              .x_stride = kScoreStride,
                              .rows = rows,
                              .runs = 1,
                              .factors = scales_of(segment.blocks[i].values),
                              .out = weights + i * rows});
    }
    for (size_t i = 0; i < segment.count; ++i) {
      for (size_t run = 0; run < runs_; ++run) {
        kernels_.multiply_runs({.x = weights + i * rows,
                                .rows = rows,
                                .runs = 1,
                                .panel = segment.blocks[i].values + run * kRunBytes,
                                .sums = out.values + run * kRunLength,
                                .sums_stride = out.stride,
                                .accumulate = i > 0,
                                .prefetch_next = segment.after(i, next).values + run * kRunBytes});
      }
    }
  }

  void finish(float* values, float weight, size_t /*kv_head*/, Destination out) const override {
    kernels_.unrotate(values, runs_);
    kernels_.encode(values, head_size_, 1 / weight, out);
  }

 private:
  static constexpr size_t kHeadsAtOnce = 8;
  static constexpr size_t kRunBytes = kRunLength * kPanelWidth;
  static constexpr size_t kLaneBytes = interleave_of(DType::kInt8);
  static constexpr uint32_t kUnsigned = 0x8080'8080;  // Adds 128 to each byte of a lane.

  // Each half of a block has its codes, and then its tokens' scales.
  size_t code_bytes() const { return runs_ * kRunBytes; }
  const float* scales_of(const std::byte* half) const {
    return reinterpret_cast<const float*>(half + code_bytes());
  }
  [[gnu::always_inline]] void prefetch_scales(const std::byte* half) const {
    for (size_t i = 0; i < kBlockTokens; i += 16) __builtin_prefetch(scales_of(half) + i);
  }

  // Leaves the codes in the thread's scratch.
  void quantize(const HeadSource& source, HeadRows rows, float scale, RunKind kind,
                size_t thread) const {
    const size_t padded = runs_ * kRunLength;
    auto* heads = scratch_.at<float>(thread, at_.heads);
    for (size_t first = 0; first < rows.count(); first += kHeadsAtOnce) {
      const size_t count = std::min(kHeadsAtOnce, rows.count() - first);
      for (size_t i = 0; i < count; ++i) {
        float* head = heads + i * padded;
        source.read(rows.token_of(first + i), rows.head_of(first + i), scale, head,
                    as_floats(head));
        std::fill(head + head_size_, head + padded, 0.0F);
      }
      kernels_.quantize_runs({.kind = kind,
                              .x = heads,
                              .x_stride = padded,
                              .rows = count,
                              .runs = runs_,
                              .out = scratch_.at<ActivationRun>(thread, at_.codes) + first,
                              .out_stride = rows.count()});
    }
  }

  // The token is a channel of the panel.
  static void write_key(const ActivationRun& key, size_t slot, std::byte* panel) {
    for (size_t k = 0; k < kRunLength; k += kLaneBytes) {
      uint32_t lane = 0;
      std::memcpy(&lane, key.codes + k, sizeof lane);
      lane ^= kUnsigned;
      std::memcpy(panel + k * kPanelWidth + slot * kLaneBytes, &lane, sizeof lane);
    }
  }

  // The token is one byte of each channel's lane.
  static void write_value(const ActivationRun value, size_t slot, std::byte* panel) {
    const size_t shift = 8 * (slot % kLaneBytes);
    const uint32_t own = 0xFFU << shift;
    std::byte* lanes = panel + (slot - slot % kLaneBytes) * kPanelWidth;
    for (size_t i = 0; i < kPanelWidth; ++i) {
      uint32_t lane = 0;
      std::memcpy(&lane, lanes + i * sizeof lane, sizeof lane);
      const uint32_t code = static_cast<uint8_t>(value.codes[i]);
      lane = (lane & ~own) | ((code << shift ^ kUnsigned) & own);
      std::memcpy(lanes + i * sizeof lane, &lane, sizeof lane);
    }
  }

  HeadSource queries_;
  HeadSource keys_;
  HeadSource values_;
  float query_scale_;
  const Kernels& kernels_;
  const Scratch& scratch_;
  size_t head_size_;
  size_t runs_;
  struct {
    size_t heads, codes, weights;
  } at_;  // Offsets in the thread's scratch.
};

}  // namespace

std::unique_ptr<CacheAttention> make_int8_attention(const AttentionInputs& inputs,
                                                    const Resources& resources,
                                                    ScratchLayout& layout) {
  return std::make_unique<Int8Attention>(inputs, resources, layout);
}

}  // namespace isoline::backends::cpu
