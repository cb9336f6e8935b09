#pragma once

#include <algorithm>
#include <map>
#include <utility>

#include "backends/pjrt/device/client.h"
#include "backends/pjrt/passes.h"
#include "base/lazy.h"

namespace isoline::backends::pjrt {

// A step in progress: its passes, and what each has on the device.
class Frame {
 public:
  // A value that has no buffer of its own.
  struct Recorded {
    std::shared_ptr<const Lazy<std::vector<float>>> record;
    size_t first;

    const float* data() const { return record->get().data() + first; }
  };

  struct Run {
    Pass pass;
    std::vector<Buffer> values;  // By id.
    std::map<Feed, Buffer> feeds;
    std::map<graph::ValueId, Recorded> recorded;
    size_t launches = 0;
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

  // Reads and writes have a value as the step has it, without padding.
  Matrix read(graph::ValueId id) const {
    const auto [axis, width] = graph_.values[id];
    Matrix whole(rows_of(id), width);
    for (const Run& run : runs) {
      if (width == 0) break;
      std::vector<float> own;
      if (run.values[id]) own = download(run.values[id], floats_of(run, id));
      const float* padded = run.values[id] ? own.data() : run.recorded.at(id).data();
      for (const auto [in_step, in_pass] : run.pass.places(axis)) {
        std::copy_n(padded + in_pass * width, width, whole.row(in_step).begin());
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

  // Makes the values in a program's record readable. It is downloaded when the first is read.
  void index(Run& run, const Buffer& record, std::span<const graph::ValueId> ids) const {
    size_t count = 0;
    for (const graph::ValueId id : ids) count += floats_of(run, id);
    const auto all = std::make_shared<const Lazy<std::vector<float>>>(
        [this, record, count] { return download(record, count); });
    for (size_t first = 0; const graph::ValueId id : ids) {
      run.recorded[id] = {all, std::exchange(first, first + floats_of(run, id))};
    }
  }

  std::vector<Run> runs;
  // Kept to the step's end, since destroying one may wait for the program that takes it.
  std::vector<Buffer> donated;

 private:
  size_t floats_of(const Run& run, graph::ValueId id) const {
    return run.pass.shape.rows(graph_.values[id].axis) * graph_.values[id].width;
  }

  std::vector<float> download(const Buffer& buffer, size_t count) const {
    std::vector<float> floats(count);
    client_.download(buffer, std::as_writable_bytes(std::span(floats)));
    return floats;
  }

  const Client& client_;
  size_t device_;
  const graph::Graph& graph_;
  const Geometry& geometry_;
  const Step& step_;
};

}  // namespace isoline::backends::pjrt
