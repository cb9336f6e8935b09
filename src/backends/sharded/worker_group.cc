#include "backends/sharded/worker_group.h"

namespace isoline::backends::sharded {
namespace {

using collective::Bytes;
using collective::kLeader;
using collective::Wait;

// An adapter that replaces the head can be larger than one message may be.
constexpr size_t kPieceBytes = size_t{16} << 20U;

}  // namespace

WorkerGroup::WorkerGroup(const graph::Graph& graph, const Team& team)
    : graph_(graph),
      team_(team),
      steps_(team.group.connect()),
      loads_(team.group.connect()),
      ranks_(steps_.size()) {
  for (size_t member = leads() ? 1 : 0; member < ranks_.size(); ++member) {
    if (!team_.ranks().contains(steps_[member]->rank())) break;
    spawn(member, [this, member] { serve_steps(member); });
    if (!leads()) spawn(member, [this] { serve_loads(); });
  }
  if (!leads()) return;
  try {
    const Binding binding(team_.places[0]);
    start(0);
  } catch (...) {
    dismiss();
    throw;
  }
}

WorkerGroup::~WorkerGroup() {
  if (leads()) dismiss();
}

void WorkerGroup::spawn(size_t member, const std::function<void()>& work) {
  const auto guarded = [this, member](const std::function<void()>& action) {
    try {
      action();
    } catch (const std::exception& error) {
      team_.group.abort(fmt::format("rank {} failed: {}", steps_[member]->rank(), error.what()));
    }
  };
  guarded([&] { threads_.emplace_back(guarded, work); });
}

// An empty message says that no more will come.
void WorkerGroup::dismiss() noexcept {
  try {
    exchange(*steps_[0], {}, kLeader, team_.ranks());
    if (spans_processes()) exchange(*loads_[0], {}, kLeader, team_.ranks());
  } catch (const std::exception& error) {
    team_.group.abort(error.what());
  }
}

void WorkerGroup::start(size_t member) {
  report(*steps_[member], [&] {
    ranks_[member] = std::make_unique<Rank>(graph_, team_, team_.places[member], *steps_[member]);
  });
}

// All ranks try the same thing, and the leader throws the first error.
void WorkerGroup::report(collective::Link& link, const std::function<void()>& attempt) const {
  collective::Writer outcome;
  try {
    attempt();
  } catch (const std::exception& error) {
    outcome.put_all(std::string_view(error.what()));
  }
  const Messages all = exchange(link, outcome.bytes(), team_.ranks(), kLeader, Wait::kUnbounded);
  for (size_t rank = 0; rank < all.size(); ++rank) {
    if (!all[rank].empty()) fail("rank {}: {}", rank, collective::Reader(all[rank]).get_text());
  }
}

void WorkerGroup::serve_steps(size_t member) {
  const Binding binding(team_.places[member]);
  start(member);
  while (true) {
    const Bytes message = steps_[member]->exchange(kLeader, team_.ranks(), Wait::kUnbounded)[0];
    if (message.empty()) return;
    ranks_[member]->run(message, {});
  }
}

Messages WorkerGroup::run(Bytes message, const Rank::TraceSink& sink) {
  const Binding binding(team_.places[0]);
  exchange(*steps_[0], message, kLeader, team_.ranks());
  return ranks_[0]->run(message, sink);
}

void WorkerGroup::load(AdapterId id, const graph::Adapter& adapter,
                       std::span<const AdapterId> forgotten) {
  const std::lock_guard lock(loading_);
  const auto load_own = [&] {
    for (size_t member = 0; member < ranks_.size() && ranks_[member]; ++member) {
      ranks_[member]->forget(forgotten);
      ranks_[member]->load(id, adapter);
    }
  };
  if (!spans_processes()) return load_own();

  // The weights go along, so the adapter's files need be on the leader's machine alone.
  collective::Writer whole;
  write_adapter(adapter, whole.put(id).put_all(forgotten));
  Bytes rest = whole.bytes();
  announce({Order::Kind::kAdapter, rest.size()});
  for (size_t size = 0; !rest.empty(); rest = rest.subspan(size)) {
    size = std::min(rest.size(), kPieceBytes);
    exchange(*loads_[0], rest.first(size), kLeader, team_.ranks());
  }
  report(*loads_[0], load_own);
}

void WorkerGroup::announce(Order order) {
  exchange(*loads_[0], collective::Writer().put(order).bytes(), kLeader, team_.ranks());
}

void WorkerGroup::serve_loads() {
  while (true) {
    const Bytes message = loads_[0]->exchange(kLeader, team_.ranks(), Wait::kUnbounded)[0];
    if (message.empty()) return;
    const auto order = collective::Reader(message).get<Order>();
    switch (order.kind) {
      case Order::Kind::kAdapter: receive_adapter(order.number); break;
      case Order::Kind::kImport: scatter_block(static_cast<BlockId>(order.number), {}); break;
      default: gather_block(order);
    }
  }
}

void WorkerGroup::receive_adapter(size_t bytes) {
  std::vector<std::byte> whole(bytes);
  for (auto next = whole.begin(); next != whole.end();) {
    next = std::ranges::copy(loads_[0]->exchange(kLeader, team_.ranks())[0], next).out;
  }
  report(*loads_[0], [&] {
    collective::Reader in(whole);
    const auto id = in.get<AdapterId>();
    ranks_[0]->forget(in.get_all<AdapterId>());
    ranks_[0]->load(id, read_adapter(in));
  });
}

// Every process calls these two. This one sends the leader its share of a block, or its size.
Messages WorkerGroup::gather_block(Order order) {
  const Backend& own = ranks_[0]->backend();
  if (order.kind == Order::Kind::kBlockSize)
    return exchange(*loads_[0], collective::Writer().put(own.block_bytes()).bytes(), team_.ranks(),
                    kLeader);
  own.export_block(static_cast<BlockId>(order.number), loads_[0]->outbox(own.block_bytes()));
  return loads_[0]->exchange(team_.ranks(), kLeader);
}

void WorkerGroup::scatter_block(BlockId block, Bytes bytes) {
  Backend& own = ranks_[0]->backend();
  own.import_block(block, leads() ? bytes.first(block_shares_[0])
                                  : loads_[0]->exchange(kLeader, team_.group.own())[0]);
  for (size_t rank = 1; rank < block_shares_.size(); ++rank) {
    bytes = bytes.subspan(block_shares_[rank - 1]);
    exchange(*loads_[0], bytes.first(block_shares_[rank]), kLeader, {rank, 1});
  }
  exchange(*loads_[0], {}, team_.ranks(), kLeader);  // No step may read it before all have it.
}

size_t WorkerGroup::block_bytes() {
  size_t bytes = 0;
  if (!spans_processes()) {
    for (size_t rank = 0; rank < team_.layout.ranks(); ++rank)
      bytes += ranks_[rank]->backend().block_bytes();
    return bytes;
  }
  const std::lock_guard lock(loading_);
  announce({Order::Kind::kBlockSize, 0});
  block_shares_.clear();
  for (const Bytes share : gather_block({Order::Kind::kBlockSize, 0})) {
    bytes += block_shares_.emplace_back(collective::Reader(share).get<size_t>());
  }
  return bytes;
}

void WorkerGroup::export_block(BlockId block, std::span<std::byte> out) {
  if (spans_processes()) {
    const std::lock_guard lock(loading_);
    announce({Order::Kind::kExport, block});
    auto next = out.begin();
    for (const Bytes share : gather_block({Order::Kind::kExport, block}))
      next = std::ranges::copy(share, next).out;
    return;
  }
  for (size_t rank = 0; rank < team_.layout.ranks(); ++rank) {
    const Backend& backend = ranks_[rank]->backend();
    backend.export_block(block, out.first(backend.block_bytes()));
    out = out.subspan(backend.block_bytes());
  }
}

void WorkerGroup::import_block(BlockId block, Bytes bytes) {
  if (spans_processes()) {
    const std::lock_guard lock(loading_);
    announce({Order::Kind::kImport, block});
    return scatter_block(block, bytes);
  }
  for (size_t rank = 0; rank < team_.layout.ranks(); ++rank) {
    const Binding binding(team_.places[rank]);  // The block's pages may be new.
    Backend& backend = ranks_[rank]->backend();
    backend.import_block(block, bytes.first(backend.block_bytes()));
    bytes = bytes.subspan(backend.block_bytes());
  }
}

void WorkerGroup::prefault_block(BlockId block) {
  for (size_t member = 0; member < ranks_.size() && ranks_[member]; ++member) {
    const Binding binding(team_.places[member]);
    ranks_[member]->backend().prefault_block(block);
  }
}

}  // namespace isoline::backends::sharded
