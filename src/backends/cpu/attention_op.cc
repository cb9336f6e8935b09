#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <optional>

#include "backends/cpu/fused_op.h"
#include "backends/cpu/head_source.h"
#include "base/error.h"
#include "base/float8.h"

// As in flash-decoding, keys are taken in segments, but at fixed positions. Each segment's softmax
// is computed alone, and the segments are merged in order. A token's result therefore cannot depend
// on how its sequence was chunked, on which tokens share its task, or on which threads took the
// segments.
namespace isoline::backends::cpu {
namespace {

constexpr size_t kSegmentKeys = 4 * kBlockTokens;
static_assert(kSegmentKeys == PrefetchStreams::kWays * kBlockTokens);
constexpr size_t kScoreUnit = 16;
constexpr size_t kScoreStride = kSegmentKeys + kScoreUnit;  // Keeps rows out of one cache set.
constexpr size_t kTargetTaskRows = 24;                      // Their scores stay in L1.
constexpr size_t kSplitBytes = size_t{32} << 20U;

// Consecutive tokens of one chunk, with all the query heads that share one key-value head. Each
// pair of token and query head is a row.
struct Task {
  const Chunk* chunk;
  size_t kv_head;
  size_t step_row;
  size_t position;
  size_t tokens;
};

// Those keys of a segment that a task may see, from the start of a block, and where they are.
struct Segment {
  struct Block {
    const std::byte* keys;
    const std::byte* values;
    const uint64_t* broken;
  };

  Range keys;
  size_t count;
  std::array<Block, PrefetchStreams::kWays> blocks;

  // One half of each block, if the segment has them all.
  std::optional<PrefetchStreams> streams_over(const std::byte* Block::* half) const {
    if (count < PrefetchStreams::kWays) return std::nullopt;
    PrefetchStreams prefetch_streams{};
    for (size_t i = 0; i < count; ++i)
      prefetch_streams.next[i] = reinterpret_cast<uintptr_t>(blocks[i].*half);
    return prefetch_streams;
  }
};

class AttentionOp final : public FusedOp {
 public:
  AttentionOp(const graph::Group& group, const graph::Node& node, const graph::KvCache& shape,
              Resources& resources)
      : resources_(resources),
        kernels_(resources.kernels),
        op_(std::get<graph::Attention>(node.op)),
        scales_(is_float8(resources.precision.cache) ? shape.scales : checkpoint::CacheScales()),
        gain_(gain_of(resources.precision.cache)),
        marks_nan_(resources.precision.cache == DType::kE4m3),
        kv_heads_(shape.heads),
        head_size_(shape.head_size),
        value_stride_(round_up(head_size_, kPanelWidth)),
        rows_per_token_(op_.heads / kv_heads_),
        tokens_per_task_(std::max<size_t>(kTargetTaskRows / rows_per_token_, 1)),
        queries_(group, node.inputs[0], head_size_, resources),
        keys_(group, node.inputs[1], head_size_, resources),
        values_(group, node.inputs[2], head_size_, resources),
        out_(resources.activations[node.output]),
        sinks_(op_.sinks ? op_.sinks->read_all() : std::vector<float>()) {
    if (head_size_ % 2 != 0) fail("{}: the CPU backend needs an even head size", node.name);
    const size_t rows = tokens_per_task_ * rows_per_token_;
    ScratchLayout layout;
    at_ = {.head = layout.add<float>(head_size_),
           .encoded = layout.add<float>(std::max(rows, kBlockTokens) * head_size_),
           .scores = layout.add<float>(rows * kScoreStride),
           .weights = layout.add<float>(rows * kScoreStride),
           .part = layout.add<std::byte>(partial_bytes(rows)),
           .total = layout.add<std::byte>(partial_bytes(rows))};
    resources.thread_scratch.reserve(layout.bytes());
    resources.shared_scratch.reserve(kSplitBytes);
  }

  void run(const Step& step) override {
    ThreadPool& pool = resources_.pool;
    step_ = &step;
    plan(step, tokens_per_task_, /*aligned=*/false, tasks_);
    const std::optional<Split> split = plan_split();
    // In decoding no task reads another's keys. Each then writes its own, into lines that it is
    // about to read anyway.
    const bool independent = !split && tasks_.size() == step.chunks.size() * kv_heads_;
    if (!independent) {
      plan(step, kBlockTokens, /*aligned=*/true, writes_);
      pool.for_each(writes_.size(),
                    [&](size_t index, size_t thread) { write_kv(writes_[index], thread); });
    }
    if (split) return run_split(*split);
    pool.for_each(tasks_.size(), [&](size_t index, size_t thread) {
      if (independent) write_kv(tasks_[index], thread);
      run_whole(tasks_[index], thread);
    });
  }

 private:
  // The most segments and rows of any task.
  struct Split {
    size_t segments = 0;
    size_t rows = 0;
  };

  // Cuts each chunk into tasks of up to `tokens`; if `aligned`, at multiples of that position.
  void plan(const Step& step, size_t tokens, bool aligned, std::vector<Task>& tasks) const {
    tasks.clear();
    size_t first_row = 0;
    for (const Chunk& chunk : step.chunks) {
      for (size_t head = 0; head < kv_heads_; ++head) {
        for (size_t done = 0; done < chunk.length; done += tasks.back().tokens) {
          const size_t position = chunk.first_position + done;
          const size_t room = aligned ? tokens - position % tokens : tokens;
          tasks.push_back(
              {&chunk, head, first_row + done, position, std::min(room, chunk.length - done)});
        }
      }
      first_row += chunk.length;
    }
  }

  // With too few tasks to keep the threads busy, each segment gets a task of its own.
  std::optional<Split> plan_split() const {
    const size_t threads = resources_.pool.size();
    if (threads == 1 || tasks_.size() >= 4 * threads) return std::nullopt;
    Split split;
    for (const Task& task : tasks_) {
      split.segments = std::max(split.segments, end_segment(task) - first_segment(task));
      split.rows = std::max(split.rows, rows_of(task));
    }
    const bool fits = tasks_.size() * split.segments * partial_bytes(split.rows) <= kSplitBytes;
    return split.segments > 1 && fits ? std::optional(split) : std::nullopt;
  }

  // Writes the task's keys and values to the cache.
  void write_kv(const Task& task, size_t thread) const {
    const Encoding encoding = resources_.precision.cache_encoding();
    auto* temporary = scratch<float>(thread, at_.head);
    auto* encoded = scratch<std::byte>(thread, at_.encoded);
    for (size_t done = 0; done < task.tokens;) {
      const PagedKvCache::Head block = block_at(task, task.position + done);
      const size_t slot = (task.position + done) % kBlockTokens;
      const size_t count = std::min(task.tokens - done, kBlockTokens - slot);
      const size_t row = task.step_row + done;
      for (size_t i = 0; i < count; ++i) {
        keys_.read(row + i, task.kv_head, 1 / scales_.key(task.kv_head), temporary,
                   {encoded + i * head_size_ * size_of(encoding), encoding});
      }
      block.keys.write_channels(slot, count, encoded);
      for (size_t i = 0; i < count; ++i) {
        std::byte* value = encoded + i * head_size_ * size_of(encoding);
        const bool bad_key = loses_nan(value);
        values_.read(row + i, task.kv_head, 1 / scales_.value(task.kv_head), temporary,
                     {value, encoding});
        block.values.prefetch_across(std::min(slot + i + 8, slot + count - 1));
        block.values.write_across(slot + i, value);
        if (marks_nan_) block.mark(slot + i, bad_key || loses_nan(value));
      }
      done += count;
    }
  }

  // Whether an encoded head holds a NaN that a matmul would read as a number.
  bool loses_nan(const std::byte* head) const {
    uint8_t largest = 0;
    for (size_t i = 0; marks_nan_ && i < head_size_; ++i) {
      largest = std::max(largest, std::to_integer<uint8_t>(head[i] & std::byte{kFloat8Nan}));
    }
    return largest == kFloat8Nan;
  }

  void run_whole(const Task& task, size_t thread) const {
    load_queries(task, thread);
    const Partial part = partial_at(scratch<std::byte>(thread, at_.part), rows_of(task));
    reduce(task, thread, [&](size_t segment) {
      attend(task, segment, thread, part);
      return part;
    });
  }

  void run_split(Split split) const {
    ThreadPool& pool = resources_.pool;
    const size_t segments = split.segments;
    const auto part = [&](size_t index) {
      return partial_at(
          resources_.shared_scratch.at<std::byte>(0, index * partial_bytes(split.rows)),
          split.rows);
    };
    pool.for_each(tasks_.size() * segments, [&](size_t index, size_t thread) {
      const Task& task = tasks_[index / segments];
      const size_t segment = first_segment(task) + index % segments;
      if (segment >= end_segment(task)) return;
      load_queries(task, thread);
      attend(task, segment, thread, part(index));
    });
    pool.for_each(tasks_.size(), [&](size_t index, size_t thread) {
      const Task& task = tasks_[index];
      reduce(task, thread, [&](size_t segment) {
        return part(index * segments + segment - first_segment(task));
      });
    });
  }

  void load_queries(const Task& task, size_t thread) const {
    const Encoding encoding = resources_.precision.operands;
    std::byte* out = scratch<std::byte>(thread, at_.encoded);
    for (size_t row = 0; row < rows_of(task); ++row, out += head_size_ * size_of(encoding)) {
      queries_.read(task.step_row + row / rows_per_token_, head_of(task, row), op_.scale,
                    scratch<float>(thread, at_.head), {out, encoding});
    }
  }

  void attend(const Task& task, size_t index, size_t thread, Partial part) const {
    const Segment segment = segment_of(task, index);
    auto* scores = scratch<float>(thread, at_.scores);
    auto* weights = scratch<std::byte>(thread, at_.weights);
    score(segment, rows_of(task), scratch<std::byte>(thread, at_.encoded), scores);
    mask(task, segment.keys, scores);
    kernels_.softmax({.rows = rows_of(task),
                      .scores = scores,
                      .stride = kScoreStride,
                      .count = round_up(segment.keys.count, kScoreUnit),
                      .scale = gain_ * scales_.key(task.kv_head),
                      .out = {weights, resources_.precision.operands},
                      .out_stride = weight_stride(),
                      .softmax = part.softmax});
    add_values(segment, after(task, index), rows_of(task), weights, part.values);
  }

  void score(const Segment& segment, size_t rows, const std::byte* queries, float* scores) const {
    const Encoding encoding = resources_.precision.operands;
    std::optional<PrefetchStreams> prefetch_streams = segment.streams_over(&Segment::Block::values);
    GemmArgs matmul{.x = queries,
                    .x_stride = head_size_ * size_of(encoding),
                    .x_encoding = encoding,
                    .rows = rows,
                    .panel_type = resources_.precision.cache,
                    .depth = head_size_,
                    .sums_stride = kScoreStride,
                    .prefetch_streams = prefetch_streams ? &*prefetch_streams : nullptr};
    for (size_t i = 0; i < segment.count; ++i) {
      matmul.panel = segment.blocks[i].keys;
      matmul.sums = scores + i * kBlockTokens;
      matmul.prefetch_next =
          i + 1 < segment.count ? segment.blocks[i + 1].keys : segment.blocks[0].values;
      kernels_.multiply(matmul);
      for (uint64_t bad = marks_nan_ ? *segment.blocks[i].broken : 0; bad != 0; bad &= bad - 1) {
        for (size_t row = 0; row < rows; ++row) {
          matmul.sums[row * kScoreStride + std::countr_zero(bad)] = NAN;
        }
      }
    }
  }

  void add_values(const Segment& segment, const Segment& next, size_t rows,
                  const std::byte* weights, float* sums) const {
    const Encoding encoding = resources_.precision.operands;
    const DType dtype = resources_.precision.cache;
    const size_t panel_bytes = kBlockTokens * kPanelWidth * size_of(dtype);
    std::optional<PrefetchStreams> prefetch_streams;
    if (segment.count == PrefetchStreams::kWays)
      prefetch_streams = next.streams_over(&Segment::Block::keys);
    GemmArgs matmul{.x_stride = weight_stride(),
                    .x_encoding = encoding,
                    .rows = rows,
                    .panel_type = dtype,
                    .sums_stride = value_stride_,
                    .prefetch_streams = prefetch_streams ? &*prefetch_streams : nullptr};
    for (size_t i = 0; i < segment.count; ++i) {
      const std::byte* prefetch_next =
          i + 1 < segment.count ? segment.blocks[i + 1].values : next.blocks[0].keys;
      const size_t keys = std::min(kBlockTokens, segment.keys.count - i * kBlockTokens);
      matmul.x = weights + i * kBlockTokens * size_of(encoding);
      matmul.depth = round_up(keys, interleave_of(dtype));
      matmul.accumulate = i > 0;
      for (size_t panel = 0; panel < value_stride_ / kPanelWidth; ++panel) {
        matmul.panel = segment.blocks[i].values + panel * panel_bytes;
        matmul.sums = sums + panel * kPanelWidth;
        matmul.prefetch_next = prefetch_next + panel * panel_bytes;
        kernels_.multiply(matmul);
      }
    }
  }

  // What this thread will most likely want next.
  Segment after(const Task& task, size_t index) const {
    if (index + 1 < end_segment(task)) return segment_of(task, index + 1);
    const Task& next = &task == &tasks_.back() ? task : (&task)[1];
    return segment_of(next, first_segment(next));
  }

  // Hides from each row the keys that it may not see, and those that pad them to whole vectors.
  void mask(const Task& task, Range keys, float* scores) const {
    constexpr float kHidden = -std::numeric_limits<float>::infinity();
    const bool hides_none = op_.first_visible(task.position + task.tokens - 1) <= keys.first &&
                            keys.end() <= end_of_visible(task, task.position);
    if (hides_none && keys.count % kScoreUnit == 0) return;
    const auto place = [&](size_t key) {
      return std::clamp(key, keys.first, keys.end()) - keys.first;
    };
    for (size_t position = task.position; position < task.position + task.tokens; ++position) {
      const size_t first = place(op_.first_visible(position));
      const size_t end = place(end_of_visible(task, position));
      for (size_t i = 0; i < rows_per_token_; ++i, scores += kScoreStride) {
        std::fill(scores, scores + first, kHidden);
        std::fill(scores + end, scores + round_up(keys.count, kScoreUnit), kHidden);
      }
    }
  }

  // Merges the task's segments in order, and writes the result.
  template <typename PartialOf>
  void reduce(const Task& task, size_t thread, const PartialOf& partial_of) const {
    const size_t rows = rows_of(task);
    const Partial total = partial_at(scratch<std::byte>(thread, at_.total), rows);
    std::fill_n(total.softmax, rows, Softmax{0, 0});
    for (size_t segment = first_segment(task); segment < end_segment(task); ++segment) {
      kernels_.merge(partial_of(segment), rows, head_size_, total);
    }
    if (op_.sinks) merge_sinks(task, thread, total);
    const float scale = gain_ * scales_.value(task.kv_head);
    for (size_t row = 0; row < rows; ++row) {
      kernels_.encode(
          total.values + row * value_stride_, head_size_, scale / total.softmax[row].sum,
          out_.at(task.step_row + row / rows_per_token_, head_of(task, row) * head_size_));
    }
  }

  void merge_sinks(const Task& task, size_t thread, Partial total) const {
    const size_t rows = rows_of(task);
    const Partial sinks = partial_at(scratch<std::byte>(thread, at_.part), rows);
    std::fill_n(sinks.values, rows * value_stride_, 0.0F);
    for (size_t row = 0; row < rows; ++row) sinks.softmax[row] = {sinks_[head_of(task, row)], 1};
    kernels_.merge(sinks, rows, head_size_, total);
  }

  size_t rows_of(const Task& task) const { return task.tokens * rows_per_token_; }
  size_t head_of(const Task& task, size_t row) const {
    return task.kv_head * rows_per_token_ + row % rows_per_token_;
  }
  size_t first_segment(const Task& task) const {
    return op_.first_visible(task.position) / kSegmentKeys;
  }
  size_t end_of_visible(const Task& task, size_t position) const {
    const size_t rest = step_->rest_of_image(task.step_row + position - task.position);
    return op_.end_of_visible(position, task.chunk->end(), rest);
  }
  size_t end_of_keys(const Task& task) const {
    return end_of_visible(task, task.position + task.tokens - 1);
  }
  size_t end_segment(const Task& task) const { return ceil_div(end_of_keys(task), kSegmentKeys); }
  Segment segment_of(const Task& task, size_t index) const {
    const size_t origin = index * kSegmentKeys;
    const size_t first_key = op_.first_visible(task.position) / kBlockTokens * kBlockTokens;
    const size_t begin = std::max(origin, first_key);
    const Range keys{begin, std::min(origin + kSegmentKeys, end_of_keys(task)) - begin};
    Segment segment{keys, ceil_div(keys.count, kBlockTokens)};
    for (size_t i = 0; i < segment.count; ++i) {
      const PagedKvCache::Head block = block_at(task, begin + i * kBlockTokens);
      segment.blocks[i] = {block.keys.data, block.values.data, block.broken};
    }
    return segment;
  }
  PagedKvCache::Head block_at(const Task& task, size_t position) const {
    return resources_.cache.at(*task.chunk, position, op_.cache, task.kv_head);
  }

  size_t weight_stride() const {
    return kSegmentKeys * size_of(resources_.precision.operands) + kScoreUnit * sizeof(float);
  }
  size_t partial_bytes(size_t rows) const {
    return round_up(rows * (value_stride_ * sizeof(float) + sizeof(Softmax)), 64);
  }
  Partial partial_at(std::byte* memory, size_t rows) const {
    return {reinterpret_cast<Softmax*>(memory + rows * value_stride_ * sizeof(float)),
            reinterpret_cast<float*>(memory), value_stride_};
  }
  template <typename T>
  T* scratch(size_t thread, size_t offset) const {
    return resources_.thread_scratch.at<T>(thread, offset);
  }

  Resources& resources_;
  const Kernels& kernels_;
  graph::Attention op_;
  checkpoint::CacheScales scales_;
  float gain_;
  bool marks_nan_;
  size_t kv_heads_;
  size_t head_size_;
  size_t value_stride_;
  size_t rows_per_token_;
  size_t tokens_per_task_;
  HeadSource queries_;
  HeadSource keys_;
  HeadSource values_;
  Activation out_;
  std::vector<float> sinks_;
  const Step* step_ = nullptr;  // The one that runs.
  struct {
    size_t head, encoded, scores, weights, part, total;
  } at_{};  // Offsets in the thread's scratch.
  std::vector<Task> tasks_;
  std::vector<Task> writes_;
};

}  // namespace

std::unique_ptr<FusedOp> make_attention_op(const graph::Graph& graph, const graph::Group& group,
                                           Resources& resources) {
  const graph::Node& node = *group.nodes.back();
  const graph::KvCache& shape = graph.caches[std::get<graph::Attention>(node.op).cache];
  return std::make_unique<AttentionOp>(group, node, shape, resources);
}

}  // namespace isoline::backends::cpu
