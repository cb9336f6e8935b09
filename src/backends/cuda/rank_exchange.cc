#include "backends/cuda/rank_exchange.h"

#include "base/log.h"
#include "collective/group.h"
#include "collective/message.h"

namespace isoline::backends::cuda {
namespace {

struct Offer {
  const Gpu* gpu;
  const std::byte* data;
  size_t size;
  CUevent ready;
};

}  // namespace

RankExchange::RankExchange(const Stream& stream, collective::Link& link, size_t ranks,
                           const Settings& settings)
    : stream_(stream),
      link_(link),
      all_{0, ranks},
      settings_(settings),
      sent_(stream.make_event()),
      received_(stream.make_event()) {}

void RankExchange::connect() {
  using collective::Reader;
  using collective::Writer;
  if (settings_.transport == Transport::kPeerCopies || std::exchange(is_connected_, true)) return;
  const bool can = settings_.transport == Transport::kNccl && Nccl::is_installed();
  const NcclId own = can && rank() == 0 ? Nccl::make_id() : NcclId{};
  const auto answers = collective::exchange(link_, Writer().put(own).put(can).bytes(), all_, all_);
  const auto unable = std::ranges::find_if(answers, [](collective::Bytes answer) {
    Reader in(answer);
    in.get<NcclId>();
    return !in.get<bool>();
  });
  if (unable == answers.end()) {
    nccl_.emplace(stream_, Reader(answers[0]).get<NcclId>(), rank(), all_.count,
                  settings_.has_failed);
  }
  if (rank() != 0) return;
  if (nccl_) return log::info("the GPUs exchange through NCCL");
  log::info("the GPUs exchange through their hosts: rank {} has no NCCL, or no GPU of its own",
            unable - answers.begin());
}

void RankExchange::exchange(Range from, Range to, std::span<const size_t> sizes,
                            const std::byte* outbox, std::byte* inbox) {
  if (settings_.transport == Transport::kPeerCopies) {
    return copy_from_peers(from, to, sizes, outbox, inbox);
  }
  if (!nccl_) return pass_through_hosts(from, to, sizes, outbox, inbox);

  // NCCL would wait for a stalled sender for good, and takes any size on trust. The hosts run ahead
  // of their GPUs, so they have time to check both.
  const size_t own = from.contains(rank()) ? sizes[rank() - from.first] : 0;
  const auto told = collective::exchange(link_, collective::Writer().put(own).bytes(), from, to);
  for (size_t sender = 0; sender < told.size(); ++sender) {
    if (collective::Reader(told[sender]).get<size_t>() == sizes[sender]) continue;
    fail("rank {} is out of step", from.first + sender);
  }
  nccl_->exchange(from, to, sizes, outbox, inbox);
}

// An event that its rank has recorded again meanwhile stands for later work, which is as good.
void RankExchange::copy_from_peers(Range from, Range to, std::span<const size_t> sizes,
                                   const std::byte* outbox, std::byte* inbox) {
  using collective::Reader;
  using collective::Writer;
  Offer own{&stream_.gpu(), outbox, 0, sent_.get()};
  if (from.contains(rank())) {
    own.size = sizes[rank() - from.first];
    stream_.record(sent_);
  }
  const auto offers = collective::exchange(link_, Writer().put(own).bytes(), from, to);
  for (size_t sender = 0; sender < offers.size(); ++sender) {
    const auto offer = Reader(offers[sender]).get<Offer>();
    if (offer.size != sizes[sender]) fail("rank {} is out of step", from.first + sender);
    stream_.follow(offer.ready);
    stream_.copy_from(*offer.gpu, inbox, offer.data, offer.size);
    inbox += offer.size;
  }

  // A sender must not write to its outbox again until all have read it.
  if (to.contains(rank())) stream_.record(received_);
  for (const collective::Bytes receipt :
       collective::exchange(link_, Writer().put(received_.get()).bytes(), to, from)) {
    stream_.follow(Reader(receipt).get<CUevent>());
  }
}

void RankExchange::pass_through_hosts(Range from, Range to, std::span<const size_t> sizes,
                                      const std::byte* outbox, std::byte* inbox) {
  if (from.contains(rank())) {
    stream_.download(link_.outbox(sizes[rank() - from.first]), outbox);
    stream_.wait();
  }
  for (size_t sender = 0; const collective::Bytes message : link_.exchange(from, to)) {
    if (message.size() != sizes[sender]) fail("rank {} is out of step", from.first + sender);
    stream_.upload(inbox, message);
    inbox += sizes[sender++];
  }
}

}  // namespace isoline::backends::cuda
