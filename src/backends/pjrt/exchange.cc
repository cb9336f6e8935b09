#include "backends/pjrt/exchange.h"

#include <cstring>

#include "backends/pjrt/lowering/ops.h"

namespace isoline::backends::pjrt {
namespace {

using collective::Bytes;
using graph::AllGather;

// How the shares of a value of this width lie, once padded: [rows, periods, columns].
struct Padded {
  Padded(const AllGather& op, size_t width)
      : periods(op.by_token ? 1 : width / op.period),
        columns(op.by_token ? width : std::ranges::max(op.shares, {}, &Range::count).count) {}

  size_t periods;
  size_t columns;
};

std::string pad_program(size_t rows, size_t own, const Padded& padded) {
  Program program;
  const TensorType type{Element::kF32, {rows, padded.periods * padded.columns}};
  if (own == 0) return program.finish({filled(program, type, 0)});
  const Tensor share = program.argument({Element::kF32, {rows, own}});
  const Tensor parts = reshape(share, {rows, padded.periods, own / padded.periods});
  return program.finish({reshape(pad_to(parts, 2, padded.columns), type.dims)});
}

std::string gather_program(const AllGather& op, size_t rows, size_t width) {
  const Padded padded(op, width);
  Program program;
  const Tensor share = program.argument({Element::kF32, {rows, padded.periods * padded.columns}});
  const Tensor tokens = op.by_token ? program.argument({Element::kI32, {rows}}) : Tensor{};
  const Tensor all =
      all_gather(reshape(share, {rows, padded.periods, padded.columns}), op.from.count);
  Tensors parts;
  for (size_t sender = 0; sender < op.from.count; ++sender) {
    const auto [first, count] = op.shares[sender];
    if (count == 0) continue;
    const Tensor own = slice(all, 0, {sender * rows, rows});
    if (!op.by_token) {
      parts.push_back(slice(own, 2, {0, count}));
      continue;
    }
    const Tensor is_own = compare(reshape(tokens, {rows, 1, 1}), "GE", static_cast<double>(first));
    parts = {parts.empty() ? own : select(is_own, own, parts[0])};
  }
  return program.finish({reshape(concat(parts, 2), {rows, width})}, op.from.count);
}

}  // namespace

bool Exchange::stays_on_devices(const AllGather& op) const {
  return shares_process_ && op.from == op.to && op.from.count > 1;
}

void Exchange::prepare(const graph::Node& node, const Shape& shape) {
  const auto& op = std::get<AllGather>(node.op);
  if (stays_on_devices(op) && op.from.contains(link_->rank())) programs_for(node, shape);
}

const Exchange::Programs& Exchange::programs_for(const graph::Node& node, const Shape& shape) {
  const auto [axis, width] = graph_.values[node.output];
  const size_t rows = shape.rows(axis);
  if (const auto known = programs_.find({&node, rows}); known != programs_.end())
    return known->second;

  const auto& op = std::get<AllGather>(node.op);
  const Padded padded(op, width);
  const size_t own = node.inputs.empty() ? 0 : graph_.values[node.inputs[0]].width;
  Programs programs;
  if (own != padded.periods * padded.columns) {
    programs.pad = accelerator_.load(pad_program(rows, own, padded));
  }
  if (link_->rank() == op.from.first) {
    programs.gather = accelerator_.load(gather_program(op, rows, width),
                                        checkpoint::consecutive_rows(op.from.first, op.from.count));
  }
  return programs_[{&node, rows}] = programs;
}

void Exchange::run(const graph::Node& node, Frame& frame) {
  const auto& op = std::get<AllGather>(node.op);
  if (!stays_on_devices(op)) return gather_through_host(node, frame);
  if (!op.from.contains(link_->rank())) {
    link_->exchange(op.from, op.to);
    return;
  }
  // Many passes fill a device's queue by themselves; see below.
  if (frame.runs.size() > 1 && !node.inputs.empty()) {
    accelerator_.client().await(frame.runs.back().values[node.inputs[0]]);
  }
  for (Frame::Run& run : frame.runs) run.values[node.output] = gather_on_devices(node, frame, run);
}

// The ranks pass only handles, and stay at most one gather ahead of their devices. On OpenXLA's CPU
// plug-in, a gather launched into a full queue holds a thread that the earlier ones need to finish.
Buffer Exchange::gather_on_devices(const graph::Node& node, Frame& frame, Frame::Run& run) {
  const auto& op = std::get<AllGather>(node.op);
  const Client& client = accelerator_.client();
  const Programs& programs = programs_for(node, run.pass.shape);
  offer_.share = node.inputs.empty() ? nullptr : run.values[node.inputs[0]];
  if (programs.pad) {
    void* const own = offer_.share.get();
    offer_.share = client.execute(programs.pad, {&own, node.inputs.size()}, 1, device_)[0];
  }
  if (op.by_token) offer_.tokens = frame.feed(run, {Feed::Kind::kTokens});
  if (latest_) client.await(latest_);

  const Range first{op.from.first, 1};
  struct Handle {
    Offer* offer;
  } handle{&offer_};
  std::memcpy(link_->outbox(sizeof handle).data(), &handle, sizeof handle);
  const std::span<const Bytes> messages = link_->exchange(op.from, first);
  if (programs.gather) {
    std::vector<Offer*> offers;
    std::vector<void*> arguments;
    for (const Bytes message : messages) {
      std::memcpy(&handle, message.data(), sizeof handle);
      const Offer* offer = offers.emplace_back(handle.offer);
      arguments.push_back(offer->share.get());
      if (op.by_token) arguments.push_back(offer->tokens.get());
    }
    const auto wholes =
        client.execute(programs.gather, arguments, offers.size(), {}, offers.size());
    for (size_t i = 0; i < offers.size(); ++i) offers[i]->whole = wholes[i];
    link_->outbox(0);
  }
  link_->exchange(first, op.from);
  latest_ = std::exchange(offer_, {}).whole;
  return latest_;
}

void Exchange::gather_through_host(const graph::Node& node, Frame& frame) {
  const auto& op = std::get<AllGather>(node.op);
  if (op.from.contains(link_->rank())) {
    const Matrix share = node.inputs.empty() ? Matrix() : frame.read(node.inputs[0]);
    const Bytes bytes = std::as_bytes(share.values());
    std::ranges::copy(bytes, link_->outbox(bytes.size()).begin());
  }
  const std::span<const Bytes> messages = link_->exchange(op.from, op.to);
  if (!op.to.contains(link_->rank())) return;

  Matrix whole(frame.rows_of(node.output), graph_.values[node.output].width);
  const size_t width = whole.columns();
  for (size_t sender = 0; sender < messages.size(); ++sender) {
    const Range share = op.shares[sender];
    if (share.count == 0) continue;
    const Range columns = op.by_token ? Range{0, width} : share;
    const size_t period = op.by_token ? width : op.period;
    const size_t block_bytes = columns.count * sizeof(float);
    if (messages[sender].size() != whole.values().size() / period * block_bytes) {
      fail("{}: rank {} is out of step", node.name, op.from.first + sender);
    }
    for (size_t at = 0; at < whole.values().size(); at += period) {
      if (op.by_token && !share.contains(frame.step().tokens[at / width])) continue;
      std::memcpy(&whole.values()[at + columns.first], &messages[sender][at / period * block_bytes],
                  block_bytes);
    }
  }
  frame.write(node.output, whole);
}

}  // namespace isoline::backends::pjrt
