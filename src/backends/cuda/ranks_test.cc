#include <gmock/gmock.h>

#include "backends/sharded/backend.h"
#include "support/formats.h"
#include "support/gpu_agreement.h"
#include "support/property.h"
#include "support/random_adapter.h"
#include "support/tiny_decoder.h"

namespace isoline::backends::cuda {
namespace {

using namespace isoline::test;

Shape pick_sharded_shape() {
  const size_t kv_heads = pick(1, 3);
  const size_t key_heads = pick(1, 3);
  const size_t layers = pick(1, 3);
  return {.vocabulary = pick(2, 90),
          .hidden = pick(2, 50),
          .intermediate = pick(2, 70),
          .layers = layers,
          .heads = kv_heads * pick(1, 3),
          .kv_heads = kv_heads,
          .biases = one_in(2),
          .qk_norm = one_in(2),
          .tied = one_in(2),
          .gated_attention = one_in(2),
          .moe = {one_in(2) ? 0 : pick(2, 4), pick(1, 2), pick(2, 40), one_in(2), one_in(2)},
          .delta = {static_cast<unsigned>(pick(0, (1U << layers) - 1)), key_heads,
                    key_heads * pick(1, 3), pick(1, 9), pick(1, 20), pick(1, 4), one_in(2)}};
}

// The ranks take the visible GPUs in turn.
TEST(Ranks, OfAnyLayoutGiveTheBitsOfOne) {
  check_property(25, [] {
    const Shape shape = pick_sharded_shape();
    const graph::Graph graph =
        with_formats(TinyDecoder::build(shape), kFormats, pick(0, kFormats.size()));
    const BackendOptions options =
        gpu_options(graph, one_in(3) ? DType::kF16 : DType::kBf16, pick(1, 9));
    const Settings settings{.is_portable = one_in(3),
                            .transport = one_in(3) ? Transport::kHosts : Transport::kPeerCopies};
    const graph::Adapter adapter = random_adapter(
        graph, {pick(0, 5), one_in(2), one_in(2), one_in(3), DType::kF32, pick(1, 3)});
    ThreadPool pool(1);
    const std::vector<uint32_t> expected = bits_from(*make_backend(graph, options, settings, pool),
                                                     graph, options.capacity, 9, &adapter);

    const size_t pipeline = pick(1, shape.layers);
    const graph::Layout layout{pick(pipeline > 1 ? 1 : 2, 6 / pipeline), pipeline,
                               pick_from<size_t>({1, 16})};
    const auto group = collective::make_local_group(layout.ranks());
    const auto make = [&](const graph::Graph& shard, ThreadPool& own, collective::Link& link) {
      BackendOptions shared = options;
      shared.ranks = layout.ranks();
      return make_backend(shard, shared, settings, own, Gpu::get(link.rank() % Gpu::count()),
                          &link);
    };
    const auto ranks =
        sharded::make_backend(graph, {*group, layout, std::vector<Place>(layout.ranks()), make});
    RC_ASSERT(bits_from(*ranks, graph, options.capacity, pick(1, 9), &adapter) == expected);
  });
}

}  // namespace
}  // namespace isoline::backends::cuda
