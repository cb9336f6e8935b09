#include "backends/cuda/rank_exchange.h"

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

RankExchange::RankExchange(const Stream& stream, collective::Link& link, bool shares_process)
    : stream_(stream),
      link_(link),
      shares_process_(shares_process),
      sent_(stream.make_event()),
      received_(stream.make_event()) {}

void RankExchange::exchange(Range from, Range to, std::span<const size_t> sizes,
                            const std::byte* outbox, std::byte* inbox) {
  shares_process_ ? copy_from_peers(from, to, sizes, outbox, inbox)
                  : pass_through_hosts(from, to, sizes, outbox, inbox);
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
