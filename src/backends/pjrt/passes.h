#pragma once

#include "backends/pjrt/buckets.h"
#include "backends/pjrt/tensor_type.h"

namespace isoline::backends::pjrt {

// What a program is told of a pass. Padding reads and writes a spare block, past the others.
struct Feed {
  enum class Kind : uint8_t {
    kTokens,     // [rows]
    kPositions,  // [sequences, tokens]
    kLengths,    // [sequences]: how many of its tokens are real.
    kSlots,      // [rows]: where in the cache each goes.
    kTables,     // [sequences, blocks of the context]
    kStates,     // [sequences, blocks of a state]
    kSnapshots,  // Where else the new state goes.
    kOutputs,    // [outputs]: rows.
    kTurns,      // [2, rows, frequencies]: cosines and sines.
    kFeatures,   // [rows, 1 + features]: whether it has any, and then those.
  };

  Kind kind;
  const graph::Rotary* rotary = nullptr;

  auto operator<=>(const Feed&) const = default;
};

// What sizes the feeds, apart from a pass's shape.
struct Geometry {
  size_t blocks;
  size_t state_blocks;
  size_t features;

  TensorType type_of(const Feed& feed, const Shape& shape) const;
};

// The part of a step that one run of the programs computes: one chunk or a stretch of one, or
// single tokens of several. They all have the same adapter.
struct Pass {
  struct Lane {
    const Chunk* chunk;
    size_t first_row;  // In the step.
    size_t first_position;
    size_t length;
    const Snapshot* snapshot;  // To be taken at its end, if any.
  };
  // Where a row of the step, or one of its outputs, is in the pass.
  struct Place {
    size_t in_step;
    size_t in_pass;
  };

  std::vector<std::byte> fill(const Feed& feed, const Step& step, const Geometry& geometry) const;
  const std::vector<Place>& places(graph::Axis axis) const {
    return axis == graph::Axis::kTokens ? rows : outputs;
  }

  Shape shape;
  std::vector<Lane> lanes;  // The last lanes of the shape, so a check reaches its far end.
  std::vector<Place> rows;
  std::vector<Place> outputs;
};

// In an order in which they can run.
std::vector<Pass> plan_passes(const Step& step, const Buckets& buckets);

}  // namespace isoline::backends::pjrt
