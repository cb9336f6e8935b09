#include "backends/cpu/quantized_activations.h"

#include <algorithm>

namespace isoline::backends::cpu {
namespace {

template <typename Element>
const std::byte* gather(const void* row, const QuantBlocks& blocks, Element* out) {
  const auto* from = static_cast<const Element*>(row);
  std::ranges::transform(blocks.order, out, [from](uint32_t column) {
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
  gather(factors_, form.blocks, reordered_factors_.data());
}

void RowQuantizer::round(Destination x, size_t row, size_t rows, ActivationBlock* out,
                         size_t thread) const {
  const QuantBlocks& blocks = form_->blocks;
  const Scratch& own = resources_->thread_scratch;
  const std::byte* ordered = x.data;
  if (!blocks.order.empty()) {
    ordered = x.encoding == Encoding::kBf16 ? gather(x.data, blocks, own.at<Bf16>(thread, 0))
                                            : gather(x.data, blocks, own.at<float>(thread, 0));
  }
  resources_->kernels.quantize_activations(
      {.x = ordered,
       .x_encoding = x.encoding,
       .blocks = blocks.count(),
       .format = form_->format,
       .terms = form_->terms,
       .out = out + row * form_->terms,
       .out_stride = rows * form_->terms,
       .factors = reordered_factors_.empty() ? factors_ : reordered_factors_.data()});
}

size_t QuantizedActivations::add(const InputForm& form) {
  for (const Entry& entry : entries_) {
    if (entry.quantizer.form() == form) return entry.offset;
  }
  entries_.push_back(
      {RowQuantizer(form, resources_),
       layout_.add<ActivationBlock>(form.blocks.count() * x_.most_rows * form.terms)});
  resources_.shared_scratch.reserve(layout_.bytes());
  return entries_.back().offset;
}

void QuantizedActivations::prepare(size_t rows) const {
  constexpr size_t kRowsPerTask = 8;  // Whole cache lines of blocks.
  if (entries_.empty()) return;
  resources_.pool.for_each(ceil_div(rows, kRowsPerTask), [&](size_t task, size_t thread) {
    for (size_t row = task * kRowsPerTask; row < std::min(rows, (task + 1) * kRowsPerTask); ++row) {
      for (const auto& [quantizer, offset] : entries_) {
        quantizer.round(x_.at(row), row, rows,
                        resources_.shared_scratch.at<ActivationBlock>(0, offset), thread);
      }
    }
  });
}

}  // namespace isoline::backends::cpu
