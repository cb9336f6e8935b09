#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <optional>

#include "backends/cpu/head_source.h"
#include "backends/cpu/stage.h"
#include "base/error.h"
#include "base/float8.h"

// Keys are taken in segments at fixed positions. Each segment's softmax is computed alone, and the
// segments are merged in order. A token's result therefore cannot depend on how its sequence was
// chunked, on which tokens share its task, or on which threads took the segments.
namespace isoline::backends::cpu {
namespace {

constexpr size_t kSegmentKeys = 4 * kBlockTokens;
static_assert(kSegmentKeys == Fan::kWays * kBlockTokens);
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

// Unnormalized attention over some of the keys, for each row of a task.
struct Partial {
  Softmax* softmax;
  float* values;
};

class AttentionStage final : public Stage {
 public:
  AttentionStage(const graph::Group& group, const graph::Node& node, const graph::KvCache& shape,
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
        out_(resources.activations[node.output]) {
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
    plan(step, tokens_per_task_, /*aligned=*/false, tasks_);
    const std::optional<Split> split = plan_split();
    // In decoding no task reads another's keys. Each then writes its own, into lines that it is
    // about to read anyway.
    const bool independent = !split && tasks_.size() == step.chunks.size() * kv_heads_;
    if (!independent) {
      plan(step, kBlockTokens, /*aligned=*/true, writes_);
      pool.for_each(writes_.size(),
                    [&](size_t index, size_t thread) { remember(writes_[index], thread); });
    }
    if (split) return run_split(*split);
    pool.for_each(tasks_.size(), [&](size_t index, size_t thread) {
      if (independent) remember(tasks_[index], thread);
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
  void remember(const Task& task, size_t thread) const {
    const Encoding encoding = resources_.precision.cache_encoding();
    auto* temporary = scratch<float>(thread, at_.head);
    auto* encoded = scratch<std::byte>(thread, at_.encoded);
    for (size_t done = 0; done < task.tokens;) {
      const Cache::Head block = block_at(task, task.position + done);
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

  // Whether an encoded head holds a NaN that a product would read as a number.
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

  void attend(const Task& task, size_t segment, size_t thread, Partial part) const {
    const Range keys = keys_of(task, segment);
    auto* scores = scratch<float>(thread, at_.scores);
    auto* weights = scratch<std::byte>(thread, at_.weights);
    score(task, keys, scratch<std::byte>(thread, at_.encoded), scores);
    mask(task, keys, scores);
    kernels_.weigh({.rows = rows_of(task),
                    .scores = scores,
                    .stride = kScoreStride,
                    .count = round_up(keys.count, kScoreUnit),
                    .scale = gain_ * scales_.key(task.kv_head),
                    .out = {weights, resources_.precision.operands},
                    .out_stride = weight_stride(),
                    .softmax = part.softmax});
    add_values(task, keys, weights, part.values);
  }

  void score(const Task& task, Range keys, const std::byte* queries, float* scores) const {
    const Encoding encoding = resources_.precision.operands;
    std::optional<Fan> fan = fan_over(task, keys, &Cache::Head::values);
    Product product{.x = queries,
                    .x_stride = head_size_ * size_of(encoding),
                    .x_encoding = encoding,
                    .rows = rows_of(task),
                    .panel_type = resources_.precision.cache,
                    .depth = head_size_,
                    .sums_stride = kScoreStride,
                    .fan = fan ? &*fan : nullptr};
    for (size_t key = keys.first; key < keys.end(); key += kBlockTokens) {
      const Cache::Head block = block_at(task, key);
      product.panel = block.keys.data;
      product.sums = scores + (key - keys.first);
      product.upcoming = key + kBlockTokens < keys.end()
                             ? block_at(task, key + kBlockTokens).keys.data
                             : block_at(task, keys.first).values.data;
      kernels_.multiply(product);
      for (uint64_t bad = marks_nan_ ? *block.broken : 0; bad != 0; bad &= bad - 1) {
        for (size_t row = 0; row < product.rows; ++row) {
          product.sums[row * kScoreStride + std::countr_zero(bad)] = NAN;
        }
      }
    }
  }

  void add_values(const Task& task, Range keys, const std::byte* weights, float* sums) const {
    const Encoding encoding = resources_.precision.operands;
    const auto [next_task, next_keys] = after(task, keys);
    std::optional<Fan> fan;
    if (fills_segment(keys)) fan = fan_over(next_task, next_keys, &Cache::Head::keys);
    Product product{.x_stride = weight_stride(),
                    .x_encoding = encoding,
                    .rows = rows_of(task),
                    .panel_type = resources_.precision.cache,
                    .sums_stride = value_stride_,
                    .fan = fan ? &*fan : nullptr};
    for (size_t key = keys.first; key < keys.end(); key += kBlockTokens) {
      const Panels values = block_at(task, key).values;
      const std::byte* upcoming = key + kBlockTokens < keys.end()
                                      ? block_at(task, key + kBlockTokens).values.data
                                      : block_at(next_task, next_keys.first).keys.data;
      product.x = weights + (key - keys.first) * size_of(encoding);
      product.depth =
          round_up(std::min(kBlockTokens, keys.end() - key), interleave_of(values.dtype));
      product.accumulate = key != keys.first;
      for (size_t panel = 0; panel < values.count(); ++panel) {
        product.panel = values.panel(panel);
        product.sums = sums + panel * kPanelWidth;
        product.upcoming = upcoming + (product.panel - values.data);
        kernels_.multiply(product);
      }
    }
  }

  // The keys that this thread will most likely want next, and for which task.
  std::pair<const Task&, Range> after(const Task& task, Range keys) const {
    if (keys.end() < end_of_keys(task)) return {task, keys_of(task, keys.end() / kSegmentKeys)};
    const Task& next = &task == &tasks_.back() ? task : (&task)[1];
    return {next, keys_of(next, first_segment(next))};
  }

  // One half of each of a segment's blocks, if it has them all.
  std::optional<Fan> fan_over(const Task& task, Range keys, Panels Cache::Head::* half) const {
    if (!fills_segment(keys)) return std::nullopt;
    Fan fan{};
    for (size_t i = 0; i < Fan::kWays; ++i) {
      const Cache::Head block = block_at(task, keys.first + i * kBlockTokens);
      fan.next[i] = reinterpret_cast<uintptr_t>((block.*half).data);
    }
    return fan;
  }

  // Hides from each row the keys that it may not see, and those that pad them to whole vectors.
  void mask(const Task& task, Range keys, float* scores) const {
    constexpr float kHidden = -std::numeric_limits<float>::infinity();
    const auto place = [&](size_t key) {
      return std::clamp(key, keys.first, keys.end()) - keys.first;
    };
    for (size_t position = task.position; position < task.position + task.tokens; ++position) {
      const size_t first = place(op_.first_visible(position));
      const size_t end = op_.causal ? place(position + 1) : keys.count;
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
      const Partial part = partial_of(segment);
      for (size_t row = 0; row < rows; ++row) {
        kernels_.merge(part.softmax[row], part.values + row * value_stride_, head_size_,
                       total.softmax[row], total.values + row * value_stride_);
      }
    }
    const float scale = gain_ * scales_.value(task.kv_head);
    for (size_t row = 0; row < rows; ++row) {
      kernels_.encode(
          total.values + row * value_stride_, head_size_, scale / total.softmax[row].sum,
          out_.at(task.step_row + row / rows_per_token_, head_of(task, row) * head_size_));
    }
  }

  size_t rows_of(const Task& task) const { return task.tokens * rows_per_token_; }
  size_t head_of(const Task& task, size_t row) const {
    return task.kv_head * rows_per_token_ + row % rows_per_token_;
  }
  size_t first_segment(const Task& task) const {
    return op_.first_visible(task.position) / kSegmentKeys;
  }
  size_t end_of_keys(const Task& task) const {
    return op_.causal ? task.position + task.tokens
                      : task.chunk->first_position + task.chunk->length;
  }
  size_t end_segment(const Task& task) const { return ceil_div(end_of_keys(task), kSegmentKeys); }
  // From the start of a block.
  Range keys_of(const Task& task, size_t segment) const {
    const size_t origin = segment * kSegmentKeys;
    const size_t first_key = op_.first_visible(task.position) / kBlockTokens * kBlockTokens;
    const size_t begin = std::max(origin, first_key);
    return {begin, std::min(origin + kSegmentKeys, end_of_keys(task)) - begin};
  }
  static bool fills_segment(Range keys) { return keys.count > kSegmentKeys - kBlockTokens; }
  Cache::Head block_at(const Task& task, size_t position) const {
    return resources_.cache.at(task.chunk->blocks[position / kBlockTokens], op_.cache,
                               task.kv_head);
  }

  size_t weight_stride() const {
    return kSegmentKeys * size_of(resources_.precision.operands) + kScoreUnit * sizeof(float);
  }
  size_t partial_bytes(size_t rows) const {
    return round_up(rows * (value_stride_ * sizeof(float) + sizeof(Softmax)), 64);
  }
  Partial partial_at(std::byte* memory, size_t rows) const {
    return {reinterpret_cast<Softmax*>(memory + rows * value_stride_ * sizeof(float)),
            reinterpret_cast<float*>(memory)};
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
  struct {
    size_t head, encoded, scores, weights, part, total;
  } at_{};  // Offsets in the thread's scratch.
  std::vector<Task> tasks_;
  std::vector<Task> writes_;
};

}  // namespace

std::unique_ptr<Stage> make_attention_stage(const graph::Graph& graph, const graph::Group& group,
                                            Resources& resources) {
  const graph::Node& node = *group.nodes.back();
  const graph::KvCache& shape = graph.caches[std::get<graph::Attention>(node.op).cache];
  return std::make_unique<AttentionStage>(group, node, shape, resources);
}

}  // namespace isoline::backends::cpu
