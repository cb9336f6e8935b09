#pragma once

#include "backends/cuda/gemm_launch.h"
#include "backends/cuda/program.h"

namespace isoline::backends::cuda {

struct Projection {
  const graph::Node* node;
  Matrices matrices;
  size_t channels;
  const float* bias = nullptr;
  Rows out;  // A row for each pick.
};

// Turns projections of one input into as few launches as their formats allow.
class MatmulBuilder {
 public:
  MatmulBuilder(const MatmulInput& input, Program& program, Launchers& out)
      : input_(input), program_(program), out_(out) {}

  void add_siblings(const std::vector<Projection>& projections);
  // `epilogue` says what becomes of the sums.
  void add(const std::vector<Projection>& projections, const GemmArgs& epilogue);
  // Into the gate's `out`.
  void add_gated(Projection gate, Projection up, ActivationFn fn);

  Rows floats_for(const Projection& projection);
  const std::set<GemmFamily>& families() const { return families_; }

 private:
  // The activations as one kind of matrix takes them.
  struct Prepared {
    const PackedMatrix* matrix;
    Rows x;
    uint32_t bytes;
    uint32_t picks_per_x;
    size_t term_stride = 0;
  };

  size_t terms_of(const PackedMatrix& matrix) const;
  bool stack(const Projection& a, const Projection& b) const;
  void add_terms(const Prepared& prepared, const GemmArgs& last, size_t matrices);
  Prepared prepare(const Matrices& all, size_t expert, const MatrixBank& bank);
  Prepared put_in_place_order(const PackedMatrix& matrix);
  Prepared quantize(const PackedMatrix& matrix, const MatrixBank& bank, bool are_alike);

  MatmulInput input_;
  Program& program_;
  Launchers& out_;
  std::vector<Prepared> prepared_;
  std::set<GemmFamily> families_;
  // Experts of one format are done before those of the next, so all share this memory.
  Rows partial_;
};

}  // namespace isoline::backends::cuda
