#pragma once

#include <optional>
#include <span>
#include <vector>

#include "backends/interface/backend.h"
#include "backends/reference/evaluator.h"

namespace isoline::verify {

// The reference's result, and for each element how far from it a correct backend may be.
struct Bounded {
  Matrix value;
  Matrix error;

  static Bounded exact(Matrix value);

  // Most elements come out of this with no error at all: it remains only where a correct backend
  // could round the other way.
  void round_to(DType dtype);
  // Likewise, as a cache does that divides each run of `head_size` columns by its scale.
  void round_to(DType dtype, std::span<const float> scales, size_t head_size);
};

// Evaluates ops on the reference backend, and derives each tolerance from the sizes of the op's own
// inputs. A fixed tolerance would either miss small faults or refuse real models, whose activations
// have outliers thousands of times the typical size.
class BoundedEvaluator {
 public:
  BoundedEvaluator(const std::vector<graph::KvCache>& caches, const backends::Rounding& rounding,
                   ThreadPool& pool);

  // Attention remembers its keys, so the steps must be those of one sequence, in order. A linear or
  // a norm must have an exact input, as it does at the start of a fused group.
  Bounded evaluate(const graph::Op& op, std::span<const Bounded* const> inputs,
                   const backends::Step& step);

  // Finishes an adapted op from its two products: `y` with its own weight, and `reduced` with the
  // adapter's down projection.
  Bounded add_low_rank(Bounded y, Bounded reduced, const graph::LowRank& low_rank,
                       const std::optional<graph::Weight>& bias);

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
  Bounded attend(graph::Attention op, Bounded queries, Bounded keys, Bounded values,
                 const backends::Step& step);

  backends::reference::Evaluator evaluator_;
  backends::Rounding rounding_;
  ThreadPool& pool_;
  std::vector<Extremes> extremes_;
};

}  // namespace isoline::verify
