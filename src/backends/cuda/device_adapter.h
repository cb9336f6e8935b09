#pragma once

#include <deque>

#include "backends/cuda/program.h"

namespace isoline::backends::cuda {

// An adapter on the GPU. It loads on a stream of its own, so steps go on meanwhile.
class DeviceAdapter final : public LoadedAdapter {
 public:
  // Of a linear's weights, or of those experts' that have one format.
  struct Replacement {
    MatrixLayout layout;
    MatrixBank bank;
  };

  DeviceAdapter(const Program& program, const graph::Adapter& adapter);

  const Delta* deltas() const { return deltas_; }  // By node.
  size_t rank() const { return rank_; }
  bool changes(size_t group) const { return changes_[group]; }
  bool replaces_matrices() const { return !replacements_.empty(); }
  std::span<const Replacement> replacements(const graph::Node& node) const;
  // For a group whose experts are on the CPU. Null if it leaves them alone.
  const LoadedAdapter* on_host(const graph::Group& group) const;

 private:
  void pack(const graph::Adapter& adapter, Allocator& memory);
  void pack_together(const graph::Adapter& adapter, const std::vector<const graph::Node*>& nodes,
                     Allocator& memory, std::vector<Delta>& deltas) const;
  void pack_replacements(const graph::Adapter& adapter, const graph::Node& node, Allocator& memory);

  const Program& program_;  // Only while it loads.
  size_t rank_;
  Stream stream_;
  Allocator memory_;
  const Delta* deltas_ = nullptr;
  std::vector<bool> changes_;
  std::deque<PackedMatrix> matrices_;
  std::map<const graph::Node*, std::vector<Replacement>> replacements_;
  std::map<const graph::Group*, std::shared_ptr<const LoadedAdapter>> on_host_;
};

}  // namespace isoline::backends::cuda
