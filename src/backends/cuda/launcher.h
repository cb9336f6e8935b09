#pragma once

#include <array>
#include <concepts>
#include <functional>
#include <set>

#include "backends/cuda/allocator.h"
#include "backends/cuda/fused_launch.h"
#include "graph/graph.h"

namespace isoline::backends::cuda {

class DeviceAdapter;

// Consecutive rows with one adapter, or with none.
struct AdapterRun {
  Range rows;
  const DeviceAdapter* adapter;
};

// The sizes that grids are made for. They may exceed the step's own, which kernels read for
// themselves.
struct Bucket {
  const StepHeader* step = nullptr;
  size_t tokens = 0;
  size_t outputs = 0;
  size_t chunks = 0;
  std::array<size_t, kTileLists> tiles{};
  std::array<size_t, 2> lora_spans{};  // By axis.
  bool only_decodes = false;           // Each chunk is one tile of decode attention.
  bool uses_wgmma = false;
  // By axis; empty if no row has an adapter. What a CUDA graph holds must not read them.
  std::array<std::vector<AdapterRun>, 2> adapters;
  std::optional<uint32_t> variant;  // For checks: every matmul's tile, if it has that many.
  size_t most_channels = SIZE_MAX;  // For checks: matmuls may leave out the later ones.

  size_t rows(graph::Axis axis) const { return axis == graph::Axis::kTokens ? tokens : outputs; }
  const StepRows* step_rows(graph::Axis axis) const {
    return axis == graph::Axis::kTokens ? &step->tokens : &step->outputs;
  }
  const std::vector<AdapterRun>& runs(graph::Axis axis) const {
    return adapters[static_cast<size_t>(axis)];
  }
};

// A launch that the kernel for fused rows can do instead.
struct Fusable {
  RowOp op;
  graph::Axis axis;
};

class Launcher {
 public:
  template <std::invocable<const Stream&, const Bucket&> Launch>
  Launcher(Launch launch) : launch_(std::move(launch)) {}  // NOLINT(*-explicit-constructor)

  void operator()(const Stream& stream, const Bucket& bucket) const { launch_(stream, bucket); }

  std::optional<Fusable> fusable;
  bool is_sibling = false;  // Of the launch before it: neither needs the other.

 private:
  std::function<void(const Stream&, const Bucket&)> launch_;
};
using Launchers = std::vector<Launcher>;

// What runs one fused group.
struct GroupLaunchers {
  Launchers launchers;
  Launchers adapted;  // In their place, when one of the step's adapters changes a matmul here.
  std::set<GemmFamily> matmul_families;
  bool needs_host = false;  // So that no CUDA graph can hold it.

  const Launchers& choose(bool is_adapted) const { return is_adapted ? adapted : launchers; }
};

template <typename Args>
void bind_step(Args& args, const Bucket& bucket, graph::Axis axis) {
  if constexpr (requires { args.step; }) args.step = bucket.step;
  if constexpr (requires { args.rows; }) args.rows = bucket.step_rows(axis);
}

// For a kernel with a block for each row and `columns` blocks across.
template <typename Args>
Launcher row_launcher(const std::string& kernel, graph::Axis axis, LaunchShape shape, Args args) {
  return [=](const Stream& stream, const Bucket& bucket) mutable {
    bind_step(args, bucket, axis);
    LaunchShape all = shape;
    all.grid_x *= bucket.rows(axis);
    stream.launch(kernel, all, args);
  };
}

// For an op that has no kernel but that one.
inline Launcher fused_launcher(graph::Axis axis, const RowOp& op) {
  Launcher launcher = [=](const Stream& stream, const Bucket& bucket) {
    FusedLaunch alone(bucket.step_rows(axis), bucket.rows(axis));
    alone.try_add(op);
    alone.launch(stream);
  };
  launcher.fusable = Fusable{op, axis};
  return launcher;
}

// With a thread for each column.
inline LaunchShape across(size_t columns) {
  return {1, ceil_div(columns, kElementwiseThreads), kElementwiseThreads};
}

inline Launcher elementwise_launcher(graph::Axis axis, const ElementwiseArgs& args) {
  return row_launcher("row_elementwise", axis, across(args.width), args);
}

}  // namespace isoline::backends::cuda
