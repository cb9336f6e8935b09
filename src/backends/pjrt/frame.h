#pragma once

#include <algorithm>
#include <map>

#include "backends/pjrt/device/client.h"
#include "backends/pjrt/passes.h"

namespace isoline::backends::pjrt {

// A step in progress: its passes, and what each has on the device.
class Frame {
 public:
  struct Run {
    Pass pass;
    std::vector<Buffer> values;  // By id.
    std::map<Feed, Buffer> feeds;
  };

  Frame(const Client& client, size_t device, const graph::Graph& graph, const Geometry& geometry,
        const Step& step, const Buckets& buckets)
      : client_(client), device_(device), graph_(graph), geometry_(geometry), step_(step) {
    for (Pass& pass : plan_passes(step, buckets)) {
      runs.push_back({std::move(pass), std::vector<Buffer>(graph.values.size())});
    }
  }

  const Step& step() const { return step_; }
  size_t rows_of(graph::ValueId id) const {
    return graph_.values[id].axis == graph::Axis::kTokens ? step_.tokens.size()
                                                          : step_.outputs.size();
  }

  const Buffer& feed(Run& run, const Feed& feed) const {
    Buffer& buffer = run.feeds[feed];
    if (!buffer) {
      buffer = client_.upload(geometry_.type_of(feed, run.pass.shape),
                              run.pass.fill(feed, step_, geometry_).data(), device_);
    }
    return buffer;
  }

  // These two have a value as the step has it, without padding.
  Matrix read(graph::ValueId id) const {
    const auto [axis, width] = graph_.values[id];
    Matrix whole(rows_of(id), width);
    for (const Run& run : runs) {
      if (width == 0) break;
      Matrix padded(run.pass.shape.rows(axis), width);
      client_.download(run.values[id], std::as_writable_bytes(padded.values()));
      for (const auto [in_step, in_pass] : run.pass.places(axis)) {
        std::ranges::copy(padded.row(in_pass), whole.row(in_step).begin());
      }
    }
    return whole;
  }

  void write(graph::ValueId id, const Matrix& whole) {
    const auto [axis, width] = graph_.values[id];
    for (Run& run : runs) {
      Matrix padded(run.pass.shape.rows(axis), width);
      for (const auto [in_step, in_pass] : run.pass.places(axis)) {
        std::ranges::copy(whole.row(in_step), padded.row(in_pass).begin());
      }
      run.values[id] =
          client_.upload({Element::kF32, {padded.rows(), width}}, padded.values().data(), device_);
    }
  }

  std::vector<Run> runs;

 private:
  const Client& client_;
  size_t device_;
  const graph::Graph& graph_;
  const Geometry& geometry_;
  const Step& step_;
};

}  // namespace isoline::backends::pjrt
