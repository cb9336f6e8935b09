#include "backends/cpu/rounded_inputs.h"

#include <algorithm>

namespace isoline::backends::cpu {
namespace {

template <typename Element>
const std::byte* gather(const void* row, const Runs& runs, Element* out) {
  const auto* from = static_cast<const Element*>(row);
  std::ranges::transform(runs.order, out, [from](uint32_t column) {
    return column == Runs::kPadding ? Element{} : from[column];
  });
  return reinterpret_cast<const std::byte*>(out);
}

}  // namespace

RowRounder::RowRounder(const InputForm& form, Resources& resources)
    : form_(&form), resources_(&resources) {
  resources.thread_scratch.reserve(form.runs.order.size() * sizeof(float));
  if (!form.runs.factors) return;
  factors_ = form.runs.factors->get().data();
  reordered_factors_.resize(form.runs.order.size());
  gather(factors_, form.runs, reordered_factors_.data());
}

void RowRounder::round(Destination x, size_t row, size_t rows, InputRun* out, size_t thread) const {
  const Runs& runs = form_->runs;
  const Scratch& own = resources_->thread_scratch;
  const std::byte* ordered = x.data;
  if (!runs.order.empty()) {
    ordered = x.encoding == Encoding::kBf16 ? gather(x.data, runs, own.at<Bf16>(thread, 0))
                                            : gather(x.data, runs, own.at<float>(thread, 0));
  }
  resources_->kernels.round_inputs(
      {.x = ordered,
       .x_encoding = x.encoding,
       .runs = runs.count(),
       .format = form_->format,
       .digits = form_->digits,
       .out = out + row * form_->digits,
       .out_stride = rows * form_->digits,
       .factors = reordered_factors_.empty() ? factors_ : reordered_factors_.data()});
}

size_t RoundedInputs::add(const InputForm& form) {
  for (const Entry& entry : entries_) {
    if (entry.rounder.form() == form) return entry.offset;
  }
  entries_.push_back({RowRounder(form, resources_),
                      layout_.add<InputRun>(form.runs.count() * x_.most_rows * form.digits)});
  resources_.shared_scratch.reserve(layout_.bytes());
  return entries_.back().offset;
}

void RoundedInputs::prepare(size_t rows) const {
  constexpr size_t kRowsPerTask = 8;  // Whole cache lines of runs.
  if (entries_.empty()) return;
  resources_.pool.for_each(ceil_div(rows, kRowsPerTask), [&](size_t task, size_t thread) {
    for (size_t row = task * kRowsPerTask; row < std::min(rows, (task + 1) * kRowsPerTask); ++row) {
      for (const auto& [rounder, offset] : entries_) {
        rounder.round(x_.at(row), row, rows, resources_.shared_scratch.at<InputRun>(0, offset),
                      thread);
      }
    }
  });
}

}  // namespace isoline::backends::cpu
