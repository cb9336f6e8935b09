#pragma once

#include <optional>
#include <span>
#include <vector>

#include "backends/interface/backend.h"
#include "backends/reference/evaluator.h"
#include "verify/bounded.h"
#include "verify/int8_attention.h"

namespace isoline::verify {

// Evaluates ops on the reference backend, and derives each tolerance from the sizes of the op's own
// inputs. A fixed tolerance would either miss small faults or refuse real models, whose activations
// have outliers thousands of times the typical size.
class BoundedEvaluator {
 public:
  BoundedEvaluator(const graph::Graph& graph, const backends::Rounding& rounding, ThreadPool& pool);

  // Some ops have state, so the steps must be those of one sequence, in order. Inputs must be
  // exact, as they are at the start of a fused group, unless the op can be fused behind another.
  // Experts are left to the caller, as linears.
  Bounded evaluate(const graph::Op& op, std::span<const Bounded* const> inputs,
                   const backends::Step& step);

  // Finishes an adapted op from its two matmuls: `y` with its own weight, and `reduced` with the
  // adapter's down projection.
  Bounded add_low_rank(Bounded y, Bounded reduced, const graph::LowRank& low_rank,
                       const std::optional<graph::Weight>& bias);
  // What an embedding's adapter has in place of its input times A.
  Bounded shrink_tokens(const graph::Weight& down, const backends::Step& step);

  // How far errors in the inputs of a matmul can move its outputs.
  Matrix carried_through(const graph::Weight& weight, const Matrix& error);

 private:
  // For each channel of a cache, the largest that it has held.
  struct Extremes {
    graph::KvCache shape;
    std::vector<float> key;
    std::vector<float> key_error;
    std::vector<float> value;
    std::vector<float> value_error;
  };

  Matrix linear_error(const graph::Linear& op, const Matrix& x, const Matrix& y) const;
  Matrix head_linear_error(const graph::HeadLinear& op, const Matrix& x, const Matrix& y) const;
  Bounded attend(graph::Attention op, Bounded queries, Bounded keys, Bounded values,
                 const backends::Step& step);

  Matrix convolution_error(const graph::Convolution& op, const Matrix& x, const Matrix& y);
  Matrix recurrence_error(const graph::GatedDelta& op, std::span<const Matrix* const> inputs);

  backends::reference::Evaluator evaluator_;
  backends::Rounding rounding_;
  ThreadPool& pool_;
  std::vector<Extremes> extremes_;
  std::vector<BoundedInt8Attention> int8_caches_;
  // By state, for each channel: the largest input of a convolution, or how long a column of a
  // recurrence's state can be, and its error.
  std::vector<std::vector<float>> state_sizes_;
  std::vector<std::vector<float>> state_errors_;
};

}  // namespace isoline::verify
