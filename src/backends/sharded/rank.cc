#include "backends/sharded/rank.h"

#include <algorithm>

#include "backends/sharded/whole_trace.h"

namespace isoline::backends::sharded {
namespace {

using collective::kLeader;

// Each part of a step reads the weights again, which fewer tokens would not pay for.
constexpr size_t kLeastPartTokens = 64;
constexpr size_t kPartsPerStage = 2;

}  // namespace

Rank::Rank(const graph::Graph& graph, const Team& team, const Place& place, collective::Link& link)
    : group_(team.group),
      layout_(team.layout),
      // The first stage would wait for each part's hidden states.
      overlaps_(team.overlaps && layout_.pipeline > 1 && !graph.hidden && is_causal(graph)),
      place_(place),
      link_(link),
      shard_(graph::shard(graph, layout_, link.rank())),
      pool_(place.threads),
      backend_(team.make_backend(shard_.graph, pool_, link)) {}

void Rank::load(AdapterId id, const graph::Adapter& adapter) {
  const Binding binding(place_);
  auto loaded = backend_->load(shard_.share_of(adapter));
  const std::lock_guard lock(mutex_);
  adapters_[id] = std::move(loaded);
}

void Rank::forget(std::span<const AdapterId> ids) {
  const std::lock_guard lock(mutex_);
  for (const AdapterId id : ids) adapters_.erase(id);
}

Messages Rank::run(collective::Bytes message, const TraceSink& sink) {
  try {
    message_.assign(message.begin(), message.end());
    collective::Reader in(message_);
    const auto level = in.get<TraceLevel>();
    forget(in.get_all<AdapterId>());
    const Step& step = received_.read(in, [&](AdapterId id) {
      const std::lock_guard lock(mutex_);
      return adapters_.at(id).get();
    });
    if (level == TraceLevel::kNone) {
      run_in_parts(step);
    } else {
      run_under(level, step, sink);
    }
    return link_.exchange(layout_.stage(layout_.pipeline - 1), kLeader);
  } catch (const GivenUp&) {
    if (sink_error_) std::rethrow_exception(std::exchange(sink_error_, nullptr));
    return {};
  } catch (const std::exception& error) {
    group_.abort(fmt::format("rank {} failed: {}", link_.rank(), error.what()));
    throw Error(*group_.failure());
  }
}

// While a later stage has one part, an earlier one can have the next.
void Rank::run_in_parts(const Step& step) {
  const Range rows{0, step.tokens.size()};
  const size_t parts = std::min(rows.count / kLeastPartTokens, kPartsPerStage * layout_.pipeline);
  if (!overlaps_ || parts <= 1 || !step.image_rests.empty()) return post(backend_->run(step, {}));

  logits_.clear();
  size_t width = 0;
  for (size_t part = 0; part < parts; ++part) {
    part_.assign_part(step, rows.part(part, parts));
    const MatrixView logits = backend_->run(part_, {});
    width = logits.columns;
    for (size_t row = 0; row < logits.rows; ++row) {
      logits_.insert(logits_.end(), logits.row(row).begin(), logits.row(row).end());
    }
  }
  post({logits_.data(), step.outputs.size(), width, width});
}

void Rank::run_under(TraceLevel level, const Step& step, const TraceSink& sink) {
  values_.clear();
  const MatrixView logits = backend_->run(step, [&](const Trace& trace) {
    if (level == TraceLevel::kAllValues) WholeTrace::record(shard_, trace, values_);
    if (sink.see_group) show([&] { sink.see_group(trace); });
    if (trace.group.nodes[0]->as<graph::AllGather>() != nullptr) sync_trace(level, sink);
  });
  sync_trace(level, sink);
  post(logits);
}

// Every rank comes by every gather, so those are where they can agree to stop.
void Rank::sync_trace(TraceLevel level, const TraceSink& sink) {
  const Range all{0, layout_.ranks()};
  if (level == TraceLevel::kAllValues) {
    const Messages values = exchange(link_, values_.bytes(), all, kLeader);
    values_.clear();
    if (sink.take_values) show([&] { sink.take_values(values); });
  }
  const std::byte stop{sink_error_ != nullptr};
  if (exchange(link_, {&stop, 1}, kLeader, all, collective::Wait::kUnbounded)[0][0] !=
      std::byte{}) {
    throw GivenUp{};
  }
}

void Rank::show(const std::function<void()>& action) {
  if (sink_error_) return;
  try {
    action();
  } catch (...) {
    sink_error_ = std::current_exception();
  }
}

void Rank::post(MatrixView logits) {
  if (!layout_.stage(layout_.pipeline - 1).contains(link_.rank())) return;
  const size_t row_bytes = logits.columns * sizeof(float);
  const std::span<std::byte> out = link_.outbox(logits.rows * row_bytes);
  pool_.for_each(logits.rows, [&](size_t row, size_t /*thread*/) {
    std::ranges::copy(std::as_bytes(logits.row(row)), out.data() + row * row_bytes);
  });
}

}  // namespace isoline::backends::sharded
