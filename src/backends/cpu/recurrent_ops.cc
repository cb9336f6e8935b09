#include <algorithm>
#include <cmath>
#include <cstring>

#include "backends/cpu/fused_op.h"
#include "base/error.h"

namespace isoline::backends::cpu {
namespace {

using Piece = StateLayout::Piece;

// Runs a task for each chunk and each part of a state, which carries that part through the chunk.
class RecurrentOp : public FusedOp {
 public:
  void run(const Step& step) final {
    first_rows_.assign(1, 0);
    for (const Chunk& chunk : step.chunks) first_rows_.push_back(first_rows_.back() + chunk.length);
    resources_.pool.for_each(step.chunks.size() * parts_, [&](size_t task, size_t thread) {
      carry(step.chunks[task / parts_], first_rows_[task / parts_], task % parts_, thread);
    });
  }

 protected:
  RecurrentOp(Resources& resources, size_t parts) : resources_(resources), parts_(parts) {}

  virtual std::span<const Piece> pieces_of(size_t part) const = 0;
  virtual void advance(const Chunk& chunk, size_t part, size_t row, size_t count,
                       size_t thread) const = 0;

  Resources& resources_;

 private:
  void carry(const Chunk& chunk, size_t first_row, size_t part, size_t thread) const {
    const PagedKvCache& cache = resources_.cache;
    for (const Piece& piece : pieces_of(part)) {
      if (chunk.first_position == 0) std::memset(cache.at(chunk.state, piece), 0, piece.bytes);
    }
    size_t done = 0;
    const auto advance_to = [&](size_t end) {
      for (size_t count = 0; done < end; done += count) {
        count = std::min(end - done, kMaxRecurrenceTokens);
        advance(chunk, part, first_row + done, count, thread);
      }
    };
    for (const Snapshot& snapshot : chunk.snapshots) {
      advance_to(snapshot.length - chunk.first_position);
      for (const Piece& piece : pieces_of(part)) {
        std::memcpy(cache.at(snapshot.blocks, piece), cache.at(chunk.state, piece), piece.bytes);
      }
    }
    advance_to(chunk.length);
  }

  size_t parts_;
  std::vector<size_t> first_rows_;  // By chunk.
};

// A part is a piece of the channels.
class ConvolutionOp final : public RecurrentOp {
 public:
  ConvolutionOp(const graph::Node& node, const graph::Convolution& op, Resources& resources)
      : RecurrentOp(resources, resources.cache.states().pieces(op.state, 0).size()),
        pieces_(resources.cache.states().pieces(op.state, 0)),
        length_(op.taps.columns()),
        x_(resources.activations[node.inputs[0]]),
        out_(resources.activations[node.output]) {
    if (length_ > kMaxTaps) fail("{}: {} taps, and the limit is {}", node.name, length_, kMaxTaps);
    const Matrix taps = op.taps.read_rows(0, op.taps.rows());
    for (const Piece& piece : pieces_) {
      Matrix& own = taps_.emplace_back(length_, piece.columns);
      for (size_t i = 0; i < std::min(piece.columns, taps.rows() - piece.first_column); ++i) {
        for (size_t tap = 0; tap < length_; ++tap) {
          own.row(tap)[i] = taps.row(piece.first_column + i)[tap];
        }
      }
    }
  }

 private:
  std::span<const Piece> pieces_of(size_t part) const override { return pieces_.subspan(part, 1); }

  void advance(const Chunk& chunk, size_t part, size_t row, size_t count,
               size_t /*thread*/) const override {
    const Piece& piece = pieces_[part];
    resources_.kernels.convolve({.rows = count,
                                 .channels = piece.columns,
                                 .length = length_,
                                 .taps = taps_[part].values().data(),
                                 .history = resources_.cache.at(chunk.state, piece),
                                 .x = x_.floats(row, piece.first_column),
                                 .out = out_.floats(row, piece.first_column),
                                 .stride = x_.stride / sizeof(float)});
  }

  std::span<const Piece> pieces_;
  size_t length_;
  std::vector<Matrix> taps_;  // By piece.
  Activation x_;
  Activation out_;
};

// An input of a group, read through the slice that was fused in front of it, if there is one.
class SlicedInput {
 public:
  SlicedInput(const graph::Group& group, graph::ValueId value, const Activations& activations) {
    if (const graph::Node* node = group.producer(value)) {
      slice_ = std::get<graph::Slice>(node->op);
      value = node->inputs[0];
    }
    source_ = activations[value];
  }

  bool cuts_heads_of(size_t size) const { return slice_ && slice_->count % size != 0; }
  const float* at(size_t row, size_t column) const {
    return source_.floats(row, slice_ ? slice_->source_of(column) : column);
  }

 private:
  std::optional<graph::Slice> slice_;
  Activation source_;
};

// A part is a value head.
class GatedDeltaOp final : public RecurrentOp {
 public:
  GatedDeltaOp(const graph::Group& group, const graph::Node& node, const graph::GatedDelta& op,
               Resources& resources)
      : RecurrentOp(resources, op.value_heads()),
        op_(op),
        queries_(group, node.inputs[0], resources.activations),
        keys_(group, node.inputs[1], resources.activations),
        values_(group, node.inputs[2], resources.activations),
        strengths_(group, node.inputs[3], resources.activations),
        steps_(group, node.inputs[4], resources.activations),
        out_(resources.activations[node.output]),
        rates_(op.rates()),
        step_biases_(op.step_biases.read_all()),
        // A length is a root mean square times the root of the size.
        key_gains_(op.key_size, 1 / std::sqrt(static_cast<float>(op.key_size))),
        query_gains_(op.key_size, 1 / static_cast<float>(op.key_size)),
        stride_(round_up(op.value_size, kStateColumnUnit)) {
    if (queries_.cuts_heads_of(op.key_size) || keys_.cuts_heads_of(op.key_size) ||
        values_.cuts_heads_of(op.value_size)) {
      fail("{}: the CPU backend needs each head in consecutive columns", node.name);
    }
    ScratchLayout layout;
    at_ = {.queries = layout.add<float>(kMaxRecurrenceTokens * op.key_size),
           .keys = layout.add<float>(kMaxRecurrenceTokens * op.key_size),
           .values = layout.add<float>(kMaxRecurrenceTokens * stride_)};
    resources.thread_scratch.reserve(layout.bytes());
  }

 private:
  std::span<const Piece> pieces_of(size_t head) const override {
    return resources_.cache.states().pieces(op_.state, head);
  }

  void advance(const Chunk& chunk, size_t head, size_t row, size_t count,
               size_t thread) const override {
    auto* queries = resources_.thread_scratch.at<float>(thread, at_.queries);
    auto* keys = resources_.thread_scratch.at<float>(thread, at_.keys);
    auto* values = resources_.thread_scratch.at<float>(thread, at_.values);
    std::array<float, kMaxRecurrenceTokens> strengths{};
    std::array<float, kMaxRecurrenceTokens> steps{};
    const size_t key_column = op_.key_head_of(head) * op_.key_size;
    for (size_t i = 0; i < count; ++i) {
      normalize(queries_.at(row + i, key_column), query_gains_, queries + i * op_.key_size);
      normalize(keys_.at(row + i, key_column), key_gains_, keys + i * op_.key_size);
      float* value = values + i * stride_;
      std::fill(std::copy_n(values_.at(row + i, head * op_.value_size), op_.value_size, value),
                value + stride_, 0.0F);
      strengths[i] = *strengths_.at(row + i, head);
      steps[i] = *steps_.at(row + i, head) + step_biases_[head];
    }
    for (const Piece& piece : pieces_of(head)) {
      resources_.kernels.recur({.tokens = count,
                                .key_size = op_.key_size,
                                .columns = piece.columns,
                                .queries = queries,
                                .keys = keys,
                                .strengths = strengths.data(),
                                .steps = steps.data(),
                                .rate = rates_[head],
                                .state = resources_.cache.at(chunk.state, piece),
                                .values = values + piece.first_column,
                                .stride = stride_});
    }
    for (size_t i = 0; i < count; ++i) {
      resources_.kernels.encode(values + i * stride_, op_.value_size, 1,
                                out_.at(row + i, head * op_.value_size));
    }
  }

  void normalize(const float* x, const std::vector<float>& gains, float* out) const {
    const float epsilon = graph::GatedDelta::kEpsilon / static_cast<float>(op_.key_size);
    resources_.kernels.rms_norm(x, gains.data(), op_.key_size, epsilon, as_floats(out));
  }

  graph::GatedDelta op_;
  SlicedInput queries_;
  SlicedInput keys_;
  SlicedInput values_;
  SlicedInput strengths_;
  SlicedInput steps_;
  Activation out_;
  std::vector<float> rates_;
  std::vector<float> step_biases_;
  std::vector<float> key_gains_;
  std::vector<float> query_gains_;
  size_t stride_;
  struct {
    size_t queries, keys, values;
  } at_{};  // Offsets in the thread's scratch.
};

}  // namespace

std::unique_ptr<FusedOp> make_recurrent_op(const graph::Group& group, Resources& resources) {
  const graph::Node& node = *group.nodes.back();
  if (const auto* convolution = node.as<graph::Convolution>()) {
    if (resources.activations[node.output].encoding != Encoding::kF32) {
      fail("{}: the CPU backend cannot feed a convolution straight into a matmul", node.name);
    }
    return std::make_unique<ConvolutionOp>(node, *convolution, resources);
  }
  return std::make_unique<GatedDeltaOp>(group, node, std::get<graph::GatedDelta>(node.op),
                                        resources);
}

}  // namespace isoline::backends::cpu
