#pragma once

#include <map>
#include <span>
#include <vector>

#include "backends/interface/step.h"
#include "base/matrix.h"
#include "base/thread_pool.h"
#include "graph/graph.h"

namespace isoline::backends::reference {

// The definition of every op: plain float32 loops over the checkpoint's own bytes. It shares no
// arithmetic with the CPU backend, which is checked against it.
class Evaluator {
 public:
  Evaluator(const graph::Graph& graph, ThreadPool& pool)
      : caches_(graph.caches),
        groups_(graph.cache_groups.size()),
        state_shapes_(graph.states),
        pool_(pool) {}

  Matrix evaluate(const graph::Op& op, std::span<const Matrix* const> inputs, const Step& step);
  void copy(const BlockCopy& blocks);

 private:
  struct CacheBlock {
    Matrix keys;
    Matrix values;
  };

  Matrix linear(const graph::Linear& op, const Matrix& x) const;
  Matrix head_linear(const graph::HeadLinear& op, const Matrix& x) const;
  Matrix embed(const graph::Embedding& op, const Step& step) const;
  Matrix matmul(const graph::Weight& matrix, const Matrix& x) const;
  void add_low_rank(const graph::LowRank& low_rank, Matrix reduced, Matrix& y) const;
  Matrix apply_experts(const graph::Op& op, const Matrix& x, const Matrix& routes) const;
  Matrix convolve(const graph::Convolution& op, const Matrix& x, const Step& step);
  Matrix recur(const graph::GatedDelta& op, std::span<const Matrix* const> inputs,
               const Step& step);
  void carry(size_t state, const Step& step,
             const std::function<void(size_t row, std::span<float> state)>& advance);
  void write_kv(size_t cache, const Matrix& keys, const Matrix& values, const Step& step);
  Matrix attend(const graph::Attention& op, const Matrix& queries, const Step& step) const;

  std::pair<size_t, BlockId> block_of(size_t cache, const Chunk& chunk, size_t position) const {
    return {cache, chunk.block_at(position, caches_[cache].group, groups_)};
  }

  std::vector<graph::KvCache> caches_;
  size_t groups_;
  std::vector<graph::RecurrentState> state_shapes_;
  ThreadPool& pool_;
  std::map<std::pair<size_t, BlockId>, CacheBlock> blocks_;  // By cache and block.
  // By state, and by the first of a sequence's blocks for them, which stands for all.
  std::map<std::pair<size_t, BlockId>, std::vector<float>> states_;
};

}  // namespace isoline::backends::reference
