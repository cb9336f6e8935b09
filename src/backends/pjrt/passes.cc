#include "backends/pjrt/passes.h"

#include <algorithm>
#include <cmath>

namespace isoline::backends::pjrt {
namespace {

using Lane = Pass::Lane;
using enum Feed::Kind;

class Planner {
 public:
  Planner(const Step& step, const Buckets& buckets)
      : step_(step),
        buckets_(buckets),
        forced_(step.bucket ? &buckets.shapes().at(*step.bucket) : nullptr),
        output_of_(step.tokens.size()) {
    for (size_t i = 0; i < step.outputs.size(); ++i) output_of_[step.outputs[i]] = i;
  }

  std::vector<Pass> run() {
    std::vector<Lane> singles;
    size_t row = 0;
    for (const Chunk& chunk : step_.chunks) {
      const Lane whole{&chunk, row, chunk.first_position, chunk.length, nullptr};
      row += chunk.length;
      if (forced_ == nullptr && chunk.length == 1 && chunk.snapshots.empty() &&
          buckets_.fit({1, 1, 1, 1}) != nullptr) {
        singles.push_back(whole);
      } else {
        cut(whole);
      }
    }
    for (std::span<const Lane> rest = singles; !rest.empty();) rest = rest.subspan(batch(rest));
    return std::move(passes_);
  }

 private:
  void cut(Lane rest) {
    const size_t most_tokens = forced_ != nullptr ? forced_->tokens : buckets_.most_tokens();
    const size_t most_outputs = forced_ != nullptr ? forced_->outputs : buckets_.most_outputs();
    std::span<const Snapshot> snapshots = rest.chunk->snapshots;
    while (rest.length > 0) {
      Lane lane = rest;
      size_t outputs = 0;
      for (lane.length = 0; lane.length < std::min(rest.length, most_tokens); ++lane.length) {
        const bool is_wanted = output_of_[lane.first_row + lane.length].has_value();
        if (lane.snapshot != nullptr || (is_wanted && outputs == most_outputs)) break;
        if (is_wanted) ++outputs;
        if (!snapshots.empty() && snapshots[0].length == lane.first_position + lane.length + 1) {
          lane.snapshot = snapshots.data();
          snapshots = snapshots.subspan(1);
        }
      }
      const Shape least{1, std::max<size_t>(lane.length, 2), end_of(lane), outputs};
      add(forced_ != nullptr ? forced_ : buckets_.fit(least), {&lane, 1});
      rest = {rest.chunk, rest.first_row + lane.length, end_of(lane), rest.length - lane.length};
    }
  }

  // Takes as many as go together, and returns their number.
  size_t batch(std::span<const Lane> lanes) {
    const Shape* shape = nullptr;
    size_t count = 0;
    for (size_t context = 0; count < lanes.size(); ++count) {
      context = std::max(context, end_of(lanes[count]));
      const Shape* larger = buckets_.fit({count + 1, 1, context, count + 1});
      if (larger == nullptr || lanes[count].chunk->adapter != lanes[0].chunk->adapter) break;
      shape = larger;
    }
    add(shape, lanes.first(std::max<size_t>(count, 1)));
    return count;
  }

  void add(const Shape* shape, std::span<const Lane> lanes) {
    if (shape == nullptr || end_of(lanes[0]) > shape->context) {
      fail("no bucket holds a sequence of {} tokens", end_of(lanes[0]));
    }
    Pass& pass = passes_.emplace_back(Pass{*shape, {lanes.begin(), lanes.end()}});
    size_t start = (shape->sequences - lanes.size()) * shape->tokens;
    for (const Lane& lane : lanes) {
      for (size_t i = 0; i < lane.length; ++i) {
        pass.rows.push_back({lane.first_row + i, start + i});
        if (const auto output = output_of_[lane.first_row + i]) {
          pass.outputs.push_back({*output, pass.outputs.size()});
        }
      }
      start += shape->tokens;
    }
  }

  static size_t end_of(const Lane& lane) { return lane.first_position + lane.length; }

  const Step& step_;
  const Buckets& buckets_;
  const Shape* forced_;
  std::vector<std::optional<size_t>> output_of_;  // By row.
  std::vector<Pass> passes_;
};

// Calls visit(sequence, lane) for each real one.
template <typename Visit>
void for_each_lane(const Pass& pass, const Visit& visit) {
  size_t sequence = pass.shape.sequences - pass.lanes.size();
  for (const Lane& lane : pass.lanes) visit(sequence++, lane);
}

// Calls visit(row in the pass, row in the step, lane, position) for each real token.
template <typename Visit>
void for_each_row(const Pass& pass, const Visit& visit) {
  for_each_lane(pass, [&](size_t sequence, const Lane& lane) {
    for (size_t i = 0; i < lane.length; ++i) {
      visit(sequence * pass.shape.tokens + i, lane.first_row + i, lane, lane.first_position + i);
    }
  });
}

void fill_blocks(const Pass& pass, Feed::Kind kind, size_t spare, std::span<int32_t> out) {
  std::ranges::fill(out, spare);
  const size_t width = out.size() / pass.shape.sequences;
  for_each_lane(pass, [&](size_t sequence, const Lane& lane) {
    std::span<const BlockId> blocks;
    if (kind == kTables) {
      blocks =
          lane.chunk->block_table.first(ceil_div(lane.first_position + lane.length, kBlockTokens));
    }
    if (kind == kStates) blocks = lane.chunk->state.first(width);
    if (kind == kSnapshots && lane.snapshot != nullptr) blocks = lane.snapshot->blocks;
    std::ranges::copy(blocks, &out[sequence * width]);
  });
}

void fill_integers(const Pass& pass, Feed::Kind kind, const Step& step, size_t spare,
                   std::span<int32_t> out) {
  if (kind == kTables || kind == kStates || kind == kSnapshots) {
    return fill_blocks(pass, kind, spare, out);
  }
  const auto set = [&](size_t at, size_t value) { out[at] = static_cast<int32_t>(value); };
  if (kind == kLengths) {
    return for_each_lane(pass,
                         [&](size_t sequence, const Lane& lane) { set(sequence, lane.length); });
  }
  if (kind == kSlots) std::ranges::fill(out, spare * kBlockTokens);
  auto output = pass.outputs.begin();
  for_each_row(pass, [&](size_t own, size_t row, const Lane& lane, size_t position) {
    if (kind == kTokens) out[own] = step.tokens[row];
    if (kind == kPositions) set(own, position);
    if (kind == kSlots) {
      set(own, lane.chunk->block_table[position / kBlockTokens] * kBlockTokens +
                   position % kBlockTokens);
    }
    if (kind == kOutputs && output != pass.outputs.end() && step.outputs[output->in_step] == row) {
      set(output++->in_pass, own);
    }
  });
}

// Done here, since a device's sine of a large angle can be far off.
void fill_turns(const Pass& pass, const graph::Rotary& rotary, const Step& step,
                std::span<float> out) {
  const size_t half = rotary.frequencies.size();
  for_each_row(pass, [&](size_t own, size_t row, const Lane& /*lane*/, size_t position) {
    for (size_t j = 0; j < half; ++j) {
      const size_t coordinate = step.coordinate(row, rotary.axis_of(j), position);
      const float angle = static_cast<float>(coordinate) * rotary.frequencies[j];
      out[own * half + j] = std::cos(angle) * rotary.amplitude;
      out[out.size() / 2 + own * half + j] = std::sin(angle) * rotary.amplitude;
    }
  });
}

void fill_features(const Pass& pass, const Step& step, std::span<float> out) {
  const size_t width = out.size() / pass.shape.rows();
  for (const auto [row, own] : pass.rows) {
    const float* features = step.features_of(row);
    if (features == nullptr) continue;
    out[own * width] = 1;
    std::copy_n(features, width - 1, &out[own * width + 1]);
  }
}

}  // namespace

TensorType Geometry::type_of(const Feed& feed, const Shape& shape) const {
  const auto integers = [](Dims dims) { return TensorType{Element::kI32, std::move(dims)}; };
  switch (feed.kind) {
    case kTokens:
    case kSlots: return integers({shape.rows()});
    case kPositions: return integers({shape.sequences, shape.tokens});
    case kLengths: return integers({shape.sequences});
    case kTables: return integers({shape.sequences, shape.context / kBlockTokens});
    case kStates:
    case kSnapshots: return integers({shape.sequences, state_blocks});
    case kOutputs: return integers({shape.outputs});
    case kTurns: return {Element::kF32, {2, shape.rows(), feed.rotary->frequencies.size()}};
    default: return {Element::kF32, {shape.rows(), 1 + features}};
  }
}

std::vector<std::byte> Pass::fill(const Feed& feed, const Step& step,
                                  const Geometry& geometry) const {
  const TensorType type = geometry.type_of(feed, shape);
  std::vector<std::byte> bytes(type.bytes());
  const std::span floats(reinterpret_cast<float*>(bytes.data()), type.count());
  if (feed.kind == kTurns) {
    fill_turns(*this, *feed.rotary, step, floats);
  } else if (feed.kind == kFeatures) {
    fill_features(*this, step, floats);
  } else {
    fill_integers(*this, feed.kind, step, geometry.blocks,
                  {reinterpret_cast<int32_t*>(bytes.data()), type.count()});
  }
  return bytes;
}

std::vector<Pass> plan_passes(const Step& step, const Buckets& buckets) {
  return Planner(step, buckets).run();
}

}  // namespace isoline::backends::pjrt
