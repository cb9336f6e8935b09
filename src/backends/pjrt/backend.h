#pragma once

#include <memory>

#include "backends/pjrt/buckets.h"
#include "backends/pjrt/device/accelerator.h"
#include "collective/link.h"

// Runs a graph on an accelerator, as StableHLO programs of static shapes. The plug-in's compiler
// chooses the order of sums, so the logits are within the self-check's tolerance, and not the same
// to the bit.
namespace isoline::backends::pjrt {

struct Options {
  DType dtype;
  std::optional<DType> cache;  // An FP8 type, in place of `dtype`.
  Capacity capacity;
  Buckets buckets;
  size_t adapter_rank = 0;  // What the programs leave room for.
};

// Where one rank runs.
struct Seat {
  Accelerator& accelerator;
  size_t device = 0;
  collective::Link* link = nullptr;  // To the other ranks, if the graph is a shard.
  bool shares_process = false;       // With all of them, each on the device of its number.
};

Rounding rounding_of(const Options& options);

// Of the device's memory. Does not depend on options.capacity.blocks.
Footprint footprint(const graph::Graph& graph, const Options& options);

// Loads the weights, and compiles the programs of every bucket.
std::unique_ptr<Backend> make_backend(const graph::Graph& graph, const Options& options,
                                      const Seat& seat);

}  // namespace isoline::backends::pjrt
