#include <algorithm>
#include <bit>
#include <cmath>
#include <optional>

#include "backends/cpu/cache_attention.h"
#include "base/float8.h"

namespace isoline::backends::cpu {
namespace {

// One half of each block, if the segment has them all.
std::optional<PrefetchStreams> streams_over(const Segment& segment,
                                            const std::byte* Segment::Block::* half) {
  if (segment.count < PrefetchStreams::kWays) return std::nullopt;
  PrefetchStreams prefetch_streams{};
  for (size_t i = 0; i < segment.count; ++i)
    prefetch_streams.next[i] = reinterpret_cast<uintptr_t>(segment.blocks[i].*half);
  return prefetch_streams;
}

// Over a cache of floats of any width, on the kernel of the float matmuls.
class FloatAttention final : public CacheAttention {
 public:
  FloatAttention(const AttentionInputs& inputs, const Resources& resources, ScratchLayout& layout)
      : queries_(inputs.queries),
        keys_(inputs.keys),
        values_(inputs.values),
        query_scale_(inputs.scale),
        kernels_(resources.kernels),
        precision_(resources.precision),
        scratch_(resources.thread_scratch),
        scales_(is_float8(precision_.cache) ? inputs.cache.scales : checkpoint::CacheScales()),
        gain_(gain_of(precision_.cache)),
        marks_nan_(precision_.cache == DType::kE4m3),
        head_size_(inputs.cache.head_size),
        at_{.head = layout.add<float>(head_size_),
            .encoded = layout.add<float>(std::max(inputs.most_rows, kBlockTokens) * head_size_),
            .weights = layout.add<float>(inputs.most_rows * kScoreStride)} {}

  size_t score_unit() const override { return kWidestVector; }

  void write(HeadRows rows, const PagedKvCache::Head& block, size_t slot,
             size_t thread) const override {
    const Encoding encoding = precision_.cache_encoding();
    const size_t head = rows.heads.first;
    const size_t count = rows.count();
    auto* temporary = scratch_.at<float>(thread, at_.head);
    auto* encoded = scratch_.at<std::byte>(thread, at_.encoded);
    for (size_t i = 0; i < count; ++i) {
      keys_.read(rows.tokens.first + i, head, 1 / scales_.key(head), temporary,
                 {encoded + i * head_size_ * size_of(encoding), encoding});
    }
    block.keys.write_channels(slot, count, encoded);
    for (size_t i = 0; i < count; ++i) {
      std::byte* value = encoded + i * head_size_ * size_of(encoding);
      const bool bad_key = loses_nan(value);
      values_.read(rows.tokens.first + i, head, 1 / scales_.value(head), temporary,
                   {value, encoding});
      block.values.prefetch_across(std::min(slot + i + 8, slot + count - 1));
      block.values.write_across(slot + i, value);
      if (marks_nan_) block.mark(slot + i, bad_key || loses_nan(value));
    }
  }

  void load_queries(HeadRows rows, size_t thread) const override {
    const Encoding encoding = precision_.operands;
    auto* out = scratch_.at<std::byte>(thread, at_.encoded);
    for (size_t row = 0; row < rows.count(); ++row, out += head_size_ * size_of(encoding)) {
      queries_.read(rows.token_of(row), rows.head_of(row), query_scale_,
                    scratch_.at<float>(thread, at_.head), {out, encoding});
    }
  }

  void score(const Segment& segment, const Segment& next, size_t rows, float* scores,
             size_t thread) const override {
    const Encoding encoding = precision_.operands;
    std::optional<PrefetchStreams> prefetch_streams =
        streams_over(segment, &Segment::Block::values);
    GemmArgs matmul{.x = scratch_.at<std::byte>(thread, at_.encoded),
                    .x_stride = head_size_ * size_of(encoding),
                    .x_encoding = encoding,
                    .rows = rows,
                    .panel_type = precision_.cache,
                    .depth = head_size_,
                    .sums_stride = kScoreStride,
                    .prefetch_streams = prefetch_streams ? &*prefetch_streams : nullptr};
    for (size_t i = 0; i < segment.count; ++i) {
      matmul.panel = segment.blocks[i].keys;
      matmul.sums = scores + i * kBlockTokens;
      matmul.prefetch_next = segment.after(i, next).keys;
      kernels_.multiply(matmul);
      for (uint64_t bad = marks_nan_ ? *segment.blocks[i].broken : 0; bad != 0; bad &= bad - 1) {
        for (size_t row = 0; row < rows; ++row) {
          matmul.sums[row * kScoreStride + std::countr_zero(bad)] = NAN;
        }
      }
    }
  }

  void weigh_values(const Segment& segment, const Segment& next, size_t rows, float* scores,
                    Partial out, size_t thread) const override {
    auto* weights = scratch_.at<std::byte>(thread, at_.weights);
    kernels_.softmax({.rows = rows,
                      .scores = scores,
                      .stride = kScoreStride,
                      .count = round_up(segment.keys.count, score_unit()),
                      .scale = gain_ * scales_.key(segment.kv_head),
                      .out = {weights, precision_.operands},
                      .out_stride = weight_stride(),
                      .softmax = out.softmax});
    add_values(segment, next, rows, weights, out);
  }

  void finish(float* values, float weight, size_t kv_head, Destination out) const override {
    kernels_.encode(values, head_size_, gain_ * scales_.value(kv_head) / weight, out);
  }

 private:
  static constexpr size_t kWidestVector = 16;

  // Whether an encoded head holds a NaN that a matmul would read as a number.
  bool loses_nan(const std::byte* head) const {
    uint8_t largest = 0;
    for (size_t i = 0; marks_nan_ && i < head_size_; ++i) {
      largest = std::max(largest, std::to_integer<uint8_t>(head[i] & std::byte{kFloat8Nan}));
    }
    return largest == kFloat8Nan;
  }

  void add_values(const Segment& segment, const Segment& next, size_t rows,
                  const std::byte* weights, Partial out) const {
    const Encoding encoding = precision_.operands;
    const DType dtype = precision_.cache;
    const size_t panel_bytes = kBlockTokens * kPanelWidth * size_of(dtype);
    std::optional<PrefetchStreams> prefetch_streams;
    if (segment.count == PrefetchStreams::kWays)
      prefetch_streams = streams_over(next, &Segment::Block::keys);
    GemmArgs matmul{.x_stride = weight_stride(),
                    .x_encoding = encoding,
                    .rows = rows,
                    .panel_type = dtype,
                    .sums_stride = out.stride,
                    .prefetch_streams = prefetch_streams ? &*prefetch_streams : nullptr};
    for (size_t i = 0; i < segment.count; ++i) {
      const size_t keys = std::min(kBlockTokens, segment.keys.count - i * kBlockTokens);
      matmul.x = weights + i * kBlockTokens * size_of(encoding);
      matmul.depth = round_up(keys, interleave_of(dtype));
      matmul.accumulate = i > 0;
      for (size_t panel = 0; panel < out.stride / kPanelWidth; ++panel) {
        matmul.panel = segment.blocks[i].values + panel * panel_bytes;
        matmul.sums = out.values + panel * kPanelWidth;
        matmul.prefetch_next = segment.after(i, next).values + panel * panel_bytes;
        kernels_.multiply(matmul);
      }
    }
  }

  size_t weight_stride() const {
    return kSegmentKeys * size_of(precision_.operands) + kScorePadding * sizeof(float);
  }

  HeadSource queries_;
  HeadSource keys_;
  HeadSource values_;
  float query_scale_;
  const Kernels& kernels_;
  const Precision& precision_;
  const Scratch& scratch_;
  checkpoint::CacheScales scales_;
  float gain_;
  bool marks_nan_;
  size_t head_size_;
  struct {
    size_t head, encoded, weights;
  } at_;  // Offsets in the thread's scratch.
};

}  // namespace

std::unique_ptr<CacheAttention> make_float_attention(const AttentionInputs& inputs,
                                                     const Resources& resources,
                                                     ScratchLayout& layout) {
  return std::make_unique<FloatAttention>(inputs, resources, layout);
}

}  // namespace isoline::backends::cpu
