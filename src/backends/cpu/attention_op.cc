#include <algorithm>
#include <limits>
#include <optional>

#include "backends/cpu/cache_attention.h"
#include "base/error.h"

// As in flash-decoding, keys are taken in segments, but at fixed positions. Each segment's softmax
// is computed alone, and the segments are merged in order. A token's result therefore cannot depend
// on how its sequence was chunked, on which tokens share its task, or on which threads took the
// segments.
namespace isoline::backends::cpu {
namespace {

constexpr size_t kTargetTaskRows = 24;  // Their scores stay in L1.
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

class AttentionOp final : public FusedOp {
 public:
  AttentionOp(const graph::Group& group, const graph::Node& node, const graph::KvCache& shape,
              Resources& resources)
      : resources_(resources),
        kernels_(resources.kernels),
        op_(std::get<graph::Attention>(node.op)),
        kv_heads_(shape.heads),
        head_size_(shape.head_size),
        value_stride_(round_up(head_size_, kPanelWidth)),
        rows_per_token_(op_.heads / kv_heads_),
        tokens_per_task_(std::max<size_t>(kTargetTaskRows / rows_per_token_, 1)),
        out_(resources.activations[node.output]),
        sinks_(op_.sinks ? op_.sinks->read_all() : std::vector<float>()) {
    if (head_size_ % 2 != 0) fail("{}: the CPU backend needs an even head size", node.name);
    const size_t rows = tokens_per_task_ * rows_per_token_;
    ScratchLayout layout;
    const auto source = [&](size_t i) {
      return HeadSource(group, node.inputs[i], head_size_, resources);
    };
    const auto make =
        resources.precision.cache == DType::kInt8 ? make_int8_attention : make_float_attention;
    attention_ = make({source(0), source(1), source(2), op_.scale, shape, rows}, resources, layout);
    at_ = {.scores = layout.add<float>(rows * kScoreStride),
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
    for (size_t done = 0; done < task.tokens;) {
      const size_t slot = (task.position + done) % kBlockTokens;
      const size_t count = std::min(task.tokens - done, kBlockTokens - slot);
      attention_->write({{task.step_row + done, count}, {task.kv_head, 1}},
                        block_at(task, task.position + done), slot, thread);
      done += count;
    }
  }

  void run_whole(const Task& task, size_t thread) const {
    attention_->load_queries(queries_of(task), thread);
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
      attention_->load_queries(queries_of(task), thread);
      attend(task, segment, thread, part(index));
    });
    pool.for_each(tasks_.size(), [&](size_t index, size_t thread) {
      const Task& task = tasks_[index];
      reduce(task, thread, [&](size_t segment) {
        return part(index * segments + segment - first_segment(task));
      });
    });
  }

  void attend(const Task& task, size_t index, size_t thread, Partial part) const {
    const Segment segment = segment_of(task, index);
    const Segment next = after(task, index);
    auto* scores = scratch<float>(thread, at_.scores);
    attention_->score(segment, next, rows_of(task), scores, thread);
    mask(task, segment.keys, scores);
    attention_->weigh_values(segment, next, rows_of(task), scores, part, thread);
  }

  // What this thread will most likely want next.
  Segment after(const Task& task, size_t index) const {
    if (index + 1 < end_segment(task)) return segment_of(task, index + 1);
    const Task& next = &task == &tasks_.back() ? task : (&task)[1];
    return segment_of(next, first_segment(next));
  }

  // Hides from each row the keys that it may not see, and those that pad them.
  void mask(const Task& task, Range keys, float* scores) const {
    constexpr float kHidden = -std::numeric_limits<float>::infinity();
    const bool hides_none = op_.first_visible(task.position + task.tokens - 1) <= keys.first &&
                            keys.end() <= end_of_visible(task, task.position);
    const size_t padded = round_up(keys.count, attention_->score_unit());
    if (hides_none && keys.count == padded) return;
    const auto place = [&](size_t key) {
      return std::clamp(key, keys.first, keys.end()) - keys.first;
    };
    for (size_t position = task.position; position < task.position + task.tokens; ++position) {
      const size_t first = place(op_.first_visible(position));
      const size_t end = place(end_of_visible(task, position));
      for (size_t i = 0; i < rows_per_token_; ++i, scores += kScoreStride) {
        std::fill(scores, scores + first, kHidden);
        std::fill(scores + end, scores + padded, kHidden);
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
      kernels_.merge(partial_of(segment), rows, value_stride_, total);
    }
    if (op_.sinks) merge_sinks(task, thread, total);
    const HeadRows queries = queries_of(task);
    for (size_t row = 0; row < rows; ++row) {
      attention_->finish(total.values + row * value_stride_, total.softmax[row].sum, task.kv_head,
                         out_.at(queries.token_of(row), queries.head_of(row) * head_size_));
    }
  }

  void merge_sinks(const Task& task, size_t thread, Partial total) const {
    const size_t rows = rows_of(task);
    const Partial sinks = partial_at(scratch<std::byte>(thread, at_.part), rows);
    std::fill_n(sinks.values, rows * value_stride_, 0.0F);
    for (size_t row = 0; row < rows; ++row)
      sinks.softmax[row] = {sinks_[queries_of(task).head_of(row)], 1};
    kernels_.merge(sinks, rows, value_stride_, total);
  }

  size_t rows_of(const Task& task) const { return task.tokens * rows_per_token_; }
  HeadRows queries_of(const Task& task) const {
    return {{task.step_row, task.tokens}, Range{task.kv_head, 1}.times(rows_per_token_)};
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
    Segment segment{task.kv_head, keys, ceil_div(keys.count, kBlockTokens)};
    for (size_t i = 0; i < segment.count; ++i) {
      const PagedKvCache::Head block = block_at(task, begin + i * kBlockTokens);
      segment.blocks[i] = {block.keys.data, block.values.data, block.broken};
    }
    return segment;
  }
  PagedKvCache::Head block_at(const Task& task, size_t position) const {
    return resources_.cache.at(*task.chunk, position, op_.cache, task.kv_head);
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
  size_t kv_heads_;
  size_t head_size_;
  size_t value_stride_;
  size_t rows_per_token_;
  size_t tokens_per_task_;
  std::unique_ptr<CacheAttention> attention_;
  Activation out_;
  std::vector<float> sinks_;
  const Step* step_ = nullptr;  // The one that runs.
  struct {
    size_t scores, part, total;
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
