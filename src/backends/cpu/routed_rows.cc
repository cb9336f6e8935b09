#include "backends/cpu/routed_rows.h"

#include <algorithm>
#include <cstring>
#include <numeric>

namespace isoline::backends::cpu {
namespace {

constexpr size_t kBatchSums = RoutedRows::kMaxBatchRows * kPanelWidth;

}  // namespace

RoutedRows::RoutedRows(std::span<const graph::Node* const> nodes, Resources& resources)
    : resources_(resources),
      x_(resources.activations[nodes[0]->inputs[0]]),
      routes_(resources.activations[nodes[0]->inputs[1]]),
      top_k_(routes_.value.width / 2),
      width_(matrix_of(experts_of(nodes[0]->op)[0])->columns()),
      slot_step_(nodes[0]->as<graph::Combine>() != nullptr ? width_ : 0),
      experts_(experts_of(nodes[0]->op).size()) {
  for (const graph::Node* node : nodes) {
    auto banks = experts_.begin();
    for (const graph::Node& expert : experts_of(node->op)) {
      const PackedMatrix& weight = resources.weights[*matrix_of(expert)];
      Projection& projection = banks++->emplace_back(Projection{&weight, expert.output});
      if (const std::optional<graph::Weight>& bias = expert.as<graph::Linear>()->bias) {
        projection.bias = bias->read_all();
        projection.bias.resize(weight.panels() * kPanelWidth);
      }
      if (const InputForm* form = weight.input_form()) {
        const size_t bytes =
            round_up(form->row_bytes() * form->terms, alignof(ActivationSuperBlock));
        rounded_bytes_ = std::max(rounded_bytes_, bytes);
      }
    }
  }

  const size_t most_picks = x_.most_rows * top_k_;
  ScratchLayout layout;
  for (size_t bank = 0; bank < nodes.size(); ++bank) {
    const size_t own = layout.add<std::byte>(most_picks * rounded_bytes_);
    for (std::vector<Projection>& banks : experts_) {
      const InputForm* form = banks[bank].weight->input_form();
      const InputForm* first = banks[0].weight->input_form();
      if (form == nullptr || (bank > 0 && first != nullptr && *first == *form)) continue;
      banks[bank].quantizer.emplace(*form, resources);
      banks[bank].rounded = own;
    }
  }
  floats_at_ = layout.add<std::byte>(most_picks * gathered().stride);
  resources.shared_scratch.reserve(layout.bytes());
  resources.thread_scratch.reserve(thread_bytes(nodes.size()));
  picks_.reserve(most_picks);
}

void RoutedRows::prepare(const Step& step, size_t ranges) {
  picks_.clear();
  batches_.clear();
  starts_.assign(1, 0);
  for (size_t range = 0; range < ranges; ++range) {
    sort(Range{0, rows(step)}.part(range, ranges));
    starts_.push_back(batches_.size());
  }
  resources_.pool.for_each(batches_.size(),
                           [&](size_t batch, size_t thread) { gather(batches_[batch], thread); });
}

// By counting, which keeps the rows of one expert, and so those of one adapter, in order.
void RoutedRows::sort(Range rows) {
  const auto for_each_pick = [&](const auto& visit) {
    for (auto row = static_cast<uint32_t>(rows.first); row < rows.end(); ++row) {
      const float* experts = routes_.floats(row);
      for (uint32_t slot = 0; slot < top_k_; ++slot) {
        visit(static_cast<size_t>(experts[slot]), Pick{row, slot});
      }
    }
  };
  size_t next = picks_.size();
  places_.assign(experts_.size(), 0);
  for_each_pick([&](size_t expert, Pick /*pick*/) { ++places_[expert]; });
  std::exclusive_scan(places_.begin(), places_.end(), places_.begin(), next);
  picks_.resize(next + rows.count * top_k_);
  for_each_pick([&](size_t expert, Pick pick) { picks_[places_[expert]++] = pick; });

  for (size_t expert = 0; expert < experts_.size(); ++expert) {
    for (const size_t first = next; next < places_[expert]; ++next) {
      const PackedAdapter* adapter = adapter_for(expert, picks_[next]);
      if (next == first || batches_.back().adapter != adapter ||
          batches_.back().count == kMaxBatchRows) {
        batches_.push_back({expert, next, 0, adapter});
      }
      ++batches_.back().count;
    }
  }
}

const PackedAdapter* RoutedRows::adapter_for(size_t expert, Pick pick) const {
  const PackedAdapter* adapter = resources_.adapted.adapter_of(x_.value.axis, pick.row);
  const auto is_changed = [&](const Projection& each) {
    return adapter->delta(each.node) != nullptr;
  };
  return adapter != nullptr && std::ranges::any_of(experts_[expert], is_changed) ? adapter
                                                                                 : nullptr;
}

void RoutedRows::gather(const Batch& batch, size_t thread) const {
  const std::vector<Projection>& banks = experts_[batch.expert];
  const auto takes_floats = [](const Projection& each) {
    return each.weight->input_form() == nullptr;
  };
  const bool copies = batch.adapter != nullptr || std::ranges::any_of(banks, takes_floats);
  const Activation floats = gathered();
  for (size_t i = 0; i < batch.count; ++i) {
    const Pick pick = picks_[batch.first + i];
    const Destination x = x_.at(pick.row, pick.slot * slot_step_);
    for (const Projection& bank : banks) {
      if (!bank.quantizer) continue;
      bank.quantizer->round(x, i, batch.count, bank.quantizer->all_scales(), rounded(bank, batch),
                            thread);
    }
    if (!copies) continue;
    std::memcpy(floats.at(batch.first + i).data, x.data, width_ * size_of(x.encoding));
    // A matmul reads BF16 and FP8 in pairs, and so one element past an odd width.
    std::memset(floats.at(batch.first + i, width_).data, 0, size_of(x.encoding));
  }

  const PackedShrink* shrink =
      batch.adapter != nullptr ? batch.adapter->shrink(banks[0].node) : nullptr;
  for (size_t panel = 0; shrink != nullptr && panel < shrink->down->panels(); ++panel) {
    resources_.adapted.shrink(*shrink, {.kernels = resources_.kernels,
                                        .x = floats,
                                        .first_row = batch.first,
                                        .rows = batch.count,
                                        .panel = panel,
                                        .sums = resources_.thread_scratch.at<float>(thread, 0),
                                        .prefetch_next = shrink->down->panel(panel + 1)});
  }
}

// An MoE's rows spread out, so that a step of many sequences may still have only small batches.
size_t RoutedRows::task_width(size_t panels) const {
  const size_t rows = experts_[0][0].weight->multi_stream_rows(resources_.kernels);
  const bool few = picks_.size() <= batches_.size() * rows;
  const auto fits = [](const Batch& batch) { return batch.count * kMaxStreams <= kMaxBatchRows; };
  return few && std::ranges::all_of(batches_, fits)
             ? panels_per_task(panels, resources_.pool.size())
             : 1;
}

float* RoutedRows::multiply(size_t bank, const Batch& batch, Range panels,
                            const std::byte* prefetch_next, size_t thread) const {
  const Projection& projection = experts_[batch.expert][bank];
  auto* spare = resources_.thread_scratch.at<float>(thread, 0);
  Activation floats = gathered();
  floats.data = floats.at(batch.first).data;
  PanelTask task{.kernels = resources_.kernels,
                 .x = floats,
                 .rounded = rounded(projection, batch),
                 .all_rows = batch.count,
                 .first_row = 0,
                 .rows = batch.count,
                 .panel = panels.first,
                 .sums = spare + (kMaxResidualTerms + bank) * kBatchSums,
                 .spare = spare,
                 .prefetch_next = prefetch_next};
  const PackedDelta* delta =
      batch.adapter != nullptr ? batch.adapter->delta(projection.node) : nullptr;
  const bool replaced = delta != nullptr && delta->weight != nullptr;
  (replaced ? delta->weight : projection.weight)->multiply_panels(task, panels.count);
  float* const sums = task.sums;
  for (; task.panel < panels.end(); ++task.panel) {
    finish(projection, delta, batch, task);
    task.sums += batch.count * kPanelWidth;
  }
  return sums;
}

// Adds an adapter's terms, and then the bias.
void RoutedRows::finish(const Projection& projection, const PackedDelta* delta, const Batch& batch,
                        PanelTask task) const {
  task.first_row = batch.first;
  if (delta != nullptr) resources_.adapted.expand(*delta, task);
  const std::vector<float>& bias =
      delta != nullptr && !delta->bias.empty() ? delta->bias : projection.bias;
  if (bias.empty()) return;
  resources_.kernels.finish({.rows = batch.count,
                             .sums = task.sums,
                             .bias = &bias[task.panel * kPanelWidth],
                             .out = as_floats(task.sums),
                             .out_stride = kPanelWidth * sizeof(float)});
}

Activation RoutedRows::gathered() const {
  return {.data = resources_.shared_scratch.at<std::byte>(0, floats_at_),
          .stride = Activation::stride_for(width_, x_.encoding),
          .encoding = x_.encoding};
}

std::byte* RoutedRows::rounded(const Projection& projection, const Batch& batch) const {
  return resources_.shared_scratch.at<std::byte>(0, projection.rounded) +
         batch.first * rounded_bytes_;
}

}  // namespace isoline::backends::cpu
