#include <algorithm>
#include <array>

#include "backends/cpu/packed_matrix.h"
#include "backends/cpu/panels.h"

namespace isoline::backends::cpu {
namespace {

// A task's sums, the slice of panel in use and the slice being prefetched all stay in L2.
constexpr size_t kMaxSliceDepth = 1024;

// The task's matmul with `part`, which is a panel or a stretch of one, from input `first` on.
GemmArgs args_with(const PanelTask& task, const Panels& part, size_t first, float* sums,
                   const std::byte* prefetch_next) {
  return {.x = task.x.at(task.first_row, first).data,
          .x_stride = task.x.stride,
          .x_encoding = task.x.encoding,
          .rows = task.rows,
          .panel = part.data,
          .panel_type = part.dtype,
          .depth = part.padded_depth(),
          .sums = sums,
          .sums_stride = kPanelWidth,
          .accumulate = task.accumulate,
          .prefetch_next = prefetch_next,
          .epilogue = first + part.depth >= task.x.value.width ? task.epilogue : nullptr};
}

// Slicing the depth leaves each chain of sums, and so its bits, as it is.
void multiply_slices(const Kernels& kernels, const GemmArgs& whole) {
  const size_t slices = ceil_div(whole.depth, kMaxSliceDepth);
  const size_t slice = round_up(ceil_div(whole.depth, slices), kNativeDepth);
  const size_t slice_bytes = slice * kPanelWidth * size_of(whole.panel_type);
  GemmArgs part = whole;
  for (size_t k = 0; k < whole.depth; k += slice) {
    part.depth = std::min(slice, whole.depth - k);
    part.prefetch_next = k + slice < whole.depth ? part.panel + slice_bytes : whole.prefetch_next;
    part.epilogue = k + slice < whole.depth ? nullptr : whole.epilogue;
    kernels.multiply(part);
    part.x += slice * size_of(whole.x_encoding);
    part.panel = part.prefetch_next;
    part.accumulate = true;
  }
}

// The same matmul with `count` panels that are `stride` bytes apart.
void multiply_spaced(const Kernels& kernels, const GemmArgs& first, size_t count, size_t stride) {
  std::array<GemmArgs, kMaxStreams> matmuls{};
  for (size_t i = 0; i < count; ++i) {
    matmuls[i] = first;
    matmuls[i].panel += i * stride;
    matmuls[i].prefetch_next += i * stride;
    matmuls[i].sums += i * first.rows * kPanelWidth;
  }
  kernels.multi_stream_gemv(matmuls.data(), count);
}

checkpoint::PanelLayout layout_of_panels(DType dtype, size_t panel_bytes) {
  const size_t bits = 8 * size_of(dtype);
  const size_t interleave = interleave_of(dtype);
  checkpoint::PanelLayout layout{kPanelWidth, panel_bytes};
  layout.values.by_row = {{0, interleave * bits}};
  layout.values.by_index = {{interleave, bits}, {0, kPanelWidth * interleave * bits}};
  return layout;
}

class PlainMatrix final : public PackedMatrix {
 public:
  PlainMatrix(const graph::Weight& weight, DType dtype)
      : PackedMatrix(weight.rows()), dtype_(dtype), depth_(weight.columns()) {
    panel_bytes_ = Panels{nullptr, dtype_, kPanelWidth, depth_}.bytes();
  }

  void pack(const graph::Weight& weight, size_t first, size_t count,
            std::vector<std::byte>& buffer) const override {
    for (size_t done = 0; done < count; done += kPanelWidth) {
      const size_t width = std::min(kPanelWidth, count - done);
      weight.read_rows(first + done, width, dtype_, buffer);
      view((first + done) / kPanelWidth).write_channels(0, width, buffer.data());
    }
  }

  checkpoint::PanelLayout layout() const override { return layout_of_panels(dtype_, panel_bytes_); }

  void read_channel(size_t channel, std::span<float> out) const override {
    view(channel / kPanelWidth).read_channel(channel % kPanelWidth, out);
  }

  void multiply(const PanelTask& task) const override {
    multiply_slices(task.kernels, args_for(task));
  }

 private:
  void multi_stream_gemv(const PanelTask& task, size_t count) const override {
    multiply_spaced(task.kernels, args_for(task), count, panel_bytes_);
  }

  GemmArgs args_for(const PanelTask& task) const {
    return args_with(task, view(task.panel), 0, task.sums, task.prefetch_next);
  }
  Panels view(size_t index) const { return {panel(index), dtype_, kPanelWidth, depth_}; }

  DType dtype_;
  size_t depth_;
};

// A panel is its codes, and then each group's scales as floats.
class Fp8Matrix final : public PackedMatrix {
 public:
  explicit Fp8Matrix(const graph::Weight& weight)
      : PackedMatrix(weight.rows()),
        depth_(weight.columns()),
        group_(weight.quantization()->group),
        code_bytes_(Panels{nullptr, kType, kPanelWidth, depth_}.bytes()) {
    panel_bytes_ = code_bytes_ + ceil_div(depth_, group_) * kPanelWidth * sizeof(float);
  }

  void pack(const graph::Weight& weight, size_t first, size_t count,
            std::vector<std::byte>& /*buffer*/) const override {
    const auto rows = weight.read_codes(checkpoint::consecutive_rows(first, count));
    for (size_t done = 0; done < count; done += kPanelWidth) {
      const size_t index = (first + done) / kPanelWidth;
      const size_t width = std::min(kPanelWidth, count - done);
      view(index, 0, depth_)
          .write_channels(0, width, reinterpret_cast<const std::byte*>(&rows.codes[done * depth_]));
      for (size_t i = 0; i < width; ++i) {
        for (size_t g = 0; g < rows.scales.columns(); ++g) {
          scales(index, g)[i] = rows.scales.row(done + i)[g] * gain_of(kType);
        }
      }
    }
  }

  checkpoint::PanelLayout layout() const override {
    checkpoint::PanelLayout layout = layout_of_panels(kType, panel_bytes_);
    layout.group_places = group_;
    layout.scales = {8 * code_bytes_, {{0, 32}}, {{0, 32 * kPanelWidth}}};
    layout.wide_scales = true;
    layout.scale_gain = static_cast<size_t>(gain_of(kType));
    return layout;
  }

  void read_channel(size_t channel, std::span<float> out) const override {
    view(channel / kPanelWidth, 0, depth_).read_channel(channel % kPanelWidth, out);
    for (size_t k = 0; k < depth_; ++k) {
      out[k] *= scales(channel / kPanelWidth, k / group_)[channel % kPanelWidth] / gain_of(kType);
    }
  }

  void multiply(const PanelTask& task) const override { multi_stream_gemv(task, 1); }

 private:
  static constexpr DType kType = DType::kE4m3;

  void multi_stream_gemv(const PanelTask& task, size_t count) const override {
    for (size_t k = 0; k < depth_; k += group_) {
      for (size_t i = 0; i < count; ++i) {
        const float* group_scales = scales(task.panel + i, k / group_);
        for (size_t at = 0; at < kPanelWidth; at += 16) __builtin_prefetch(group_scales + at);
      }
      const Panels part = view(task.panel, k, std::min(group_, depth_ - k));
      const std::byte* prefetch_next =
          k + group_ < depth_ ? part.data + part.bytes() : task.prefetch_next;
      const GemmArgs matmul = args_with(task, part, k, task.spare, prefetch_next);
      count == 1 ? multiply_slices(task.kernels, matmul)
                 : multiply_spaced(task.kernels, matmul, count, panel_bytes_);
      for (size_t i = 0; i < count; ++i) {
        const size_t offset = i * task.rows * kPanelWidth;
        task.kernels.add_scaled({.rows = task.rows,
                                 .parts = task.spare + offset,
                                 .parts_per_row = 1,
                                 .scales = scales(task.panel + i, k / group_),
                                 .sums = task.sums + offset,
                                 .accumulate = k != 0});
      }
    }
  }

  Panels view(size_t index, size_t first, size_t depth) const {
    return {panel(index) + first * kPanelWidth, kType, kPanelWidth, depth};
  }
  float* scales(size_t index, size_t group) const {
    return reinterpret_cast<float*>(panel(index) + code_bytes_) + group * kPanelWidth;
  }

  size_t depth_;
  size_t group_;
  size_t code_bytes_;
};

}  // namespace

std::unique_ptr<PackedMatrix> make_plain_matrix(const graph::Weight& weight, DType dtype) {
  return std::make_unique<PlainMatrix>(weight, dtype);
}

std::unique_ptr<PackedMatrix> make_fp8_matrix(const graph::Weight& weight) {
  return std::make_unique<Fp8Matrix>(weight);
}

}  // namespace isoline::backends::cpu
