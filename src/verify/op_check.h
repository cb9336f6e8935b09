#pragma once

#include <optional>
#include <string>

#include "verify/error_bounds.h"
#include "verify/self_check_depth.h"

namespace isoline::verify {

// Holds each group that a backend runs to the reference's result on the same inputs, so an error
// shows in the op that made it and nowhere else. It follows one sequence from its first token.
class OpCheck {
 public:
  OpCheck(const backends::Rounding& rounding, Depth depth, ThreadPool& pool,
          const graph::Adapter* adapter = nullptr)
      : rounding_(rounding), depth_(depth), pool_(pool), adapter_(adapter) {}

  // Says what is wrong, if anything is. The step must want the logits of all its tokens.
  std::optional<std::string> check(const backends::Trace& trace, const backends::Step& step);

  // Names the op, its layer, its number format and its kernels.
  std::string describe(const backends::Trace& trace, graph::ValueId output) const;

  size_t values_compared() const { return values_compared_; }

 private:
  using Channels = std::vector<size_t>;

  Channels choose_channels(const graph::Group& group, const Matrix& output);
  bool is_sampled(const graph::Group& group, size_t row, size_t rows) const;
  graph::Op op_of(const graph::Node& node) const;
  std::optional<std::string> compare(const backends::Trace& trace, const backends::Step& step,
                                     graph::ValueId output, const Matrix& whole,
                                     const Channels& channels);
  Bounded expect(const backends::Trace& trace, const backends::Step& step, graph::ValueId value,
                 const Channels& channels);
  Bounded expect_matmul(graph::Linear op, Bounded x, const backends::Step& step,
                        const Channels& channels);
  Bounded expect_experts(const backends::Trace& trace, const backends::Step& step,
                         const graph::Node& node, const Matrix& x, const Matrix& routes,
                         const Channels& channels);
  Bounded expect_embedding(graph::Embedding op, const backends::Step& step,
                           const Channels& channels);
  graph::LowRank narrowed(graph::LowRank low_rank, const Channels& channels) const;

  backends::Rounding rounding_;
  Depth depth_;
  ThreadPool& pool_;
  const graph::Adapter* adapter_;  // The sequence's, or null.
  std::optional<BoundedEvaluator> evaluator_;
  std::vector<std::vector<const graph::Node*>> readers_;
  size_t samples_taken_ = 0;
  size_t values_compared_ = 0;
};

}  // namespace isoline::verify
