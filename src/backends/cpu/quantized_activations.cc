#include "backends/cpu/quantized_activations.h"

#include <algorithm>
#include <span>

#include "backends/cpu/task_sizes.h"

namespace isoline::backends::cpu {
namespace {

template <typename Element>
const std::byte* gather(const void* row, std::span<const uint32_t> order, Element* out) {
  const auto* from = static_cast<const Element*>(row);
  std::ranges::transform(order, out, [from](uint32_t column) {
    return column == QuantBlocks::kPadding ? Element{} : from[column];
  });
  return reinterpret_cast<const std::byte*>(out);
}

}  // namespace

RowQuantizer::RowQuantizer(const InputForm& form, Resources& resources)
    : form_(&form), resources_(&resources) {
  resources.thread_scratch.reserve(form.blocks.order.size() * sizeof(float));
  if (!form.blocks.factors) return;
  factors_ = form.blocks.factors->get().data();
  reordered_factors_.resize(form.blocks.order.size());
  gather(factors_, form.blocks.order, reordered_factors_.data());
}

void RowQuantizer::round(Destination x, size_t row, size_t rows, Range scales, std::byte* out,
                         size_t thread) const {
  if (scales.count == 0) return;
  Range places = scales.times(form_->blocks.per_scale * form_->blocks.length);
  places.count = std::min(places.count, form_->blocks.places - places.first);
  const Scratch& own = resources_->thread_scratch;
  const std::byte* ordered = x.data + places.first * size_of(x.encoding);
  if (!form_->blocks.order.empty()) {
    const auto order = std::span(form_->blocks.order).subspan(places.first, places.count);
    ordered = x.encoding == Encoding::kBf16 ? gather(x.data, order, own.at<Bf16>(thread, 0))
                                            : gather(x.data, order, own.at<float>(thread, 0));
  }
  const float* factors = reordered_factors_.empty() ? factors_ : reordered_factors_.data();
  resources_->kernels.quantize_activations(
      {.x = ordered,
       .x_encoding = x.encoding,
       .blocks = places.count / form_->blocks.length,
       .format = form_->format,
       .terms = form_->terms,
       .out = out + (scales.first * rows + row) * form_->terms * form_->scaled_bytes(),
       .out_stride = rows * form_->terms,
       .factors = factors != nullptr ? factors + places.first : nullptr,
       .rotated_places = std::max(form_->blocks.rotated_places, places.first) - places.first});
}

size_t QuantizedActivations::add(const InputForm& form) {
  for (const Entry& entry : entries_) {
    if (entry.quantizer.form() == form) return entry.offset;
  }
  entries_.push_back({RowQuantizer(form, resources_),
                      layout_.add<std::byte>(form.row_bytes() * x_.most_rows * form.terms)});
  resources_.shared_scratch.reserve(layout_.bytes());
  return entries_.back().offset;
}

void QuantizedActivations::prepare(size_t rows) const {
  constexpr size_t kRowsPerTask = 8;  // Whole cache lines of blocks.
  if (entries_.empty() || rows == 0) return;
  // Threads that are left over share the columns.
  const size_t groups = ceil_div(rows, kRowsPerTask);
  const size_t parts =
      std::max<size_t>(useful_threads(rows * x_.value.width, resources_.pool.size()) / groups, 1);
  resources_.pool.for_each(groups * parts, [&](size_t task, size_t thread) {
    const size_t first = task / parts * kRowsPerTask;
    for (size_t row = first; row < std::min(rows, first + kRowsPerTask); ++row) {
      for (const auto& [quantizer, offset] : entries_) {
        quantizer.round(x_.at(row), row, rows, quantizer.all_scales().part(task % parts, parts),
                        resources_.shared_scratch.at<std::byte>(0, offset), thread);
      }
    }
  });
}

}  // namespace isoline::backends::cpu
