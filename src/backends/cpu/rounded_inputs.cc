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

size_t RoundedInputs::add(const InputForm& form) {
  for (const Entry& entry : entries_) {
    if (*entry.form == form) return entry.offset;
  }
  entries_.push_back(
      {&form, layout_.add<InputRun>(form.runs.count() * x_.most_rows * form.digits)});
  if (form.runs.factors) {
    std::vector<float>& ordered = entries_.back().factors;
    ordered.resize(form.runs.order.size());
    gather(form.runs.factors->get().data(), form.runs, ordered.data());
  }
  resources_.shared_scratch.reserve(layout_.bytes());
  resources_.thread_scratch.reserve(form.runs.order.size() * sizeof(float));
  return entries_.back().offset;
}

void RoundedInputs::prepare(size_t rows) const {
  constexpr size_t kRowsPerTask = 8;  // Whole cache lines of runs.
  if (entries_.empty()) return;
  resources_.pool.for_each(ceil_div(rows, kRowsPerTask), [&](size_t task, size_t thread) {
    for (size_t row = task * kRowsPerTask; row < std::min(rows, (task + 1) * kRowsPerTask); ++row) {
      for (const Entry& entry : entries_) round_row(entry, row, rows, thread);
    }
  });
}

void RoundedInputs::round_row(const Entry& entry, size_t row, size_t rows, size_t thread) const {
  const InputForm& form = *entry.form;
  const Scratch& own = resources_.thread_scratch;
  const std::byte* x = x_.at(row).data;
  if (!form.runs.is_identity) {
    x = x_.encoding == Encoding::kBf16 ? gather(x, form.runs, own.at<Bf16>(thread, 0))
                                       : gather(x, form.runs, own.at<float>(thread, 0));
  }
  resources_.kernels.round_inputs(
      {.x = x,
       .x_encoding = x_.encoding,
       .runs = form.runs.count(),
       .format = form.format,
       .digits = form.digits,
       .out = resources_.shared_scratch.at<InputRun>(0, entry.offset) + row * form.digits,
       .out_stride = rows * form.digits,
       .factors = entry.factors.empty() ? nullptr : entry.factors.data()});
}

}  // namespace isoline::backends::cpu
