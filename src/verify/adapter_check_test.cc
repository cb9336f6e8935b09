#include "verify/adapter_check.h"

#include <gmock/gmock.h>

#include "backends/cpu/backend.h"
#include "support/cpu_capacity.h"
#include "support/errors.h"
#include "support/formats.h"
#include "support/random_adapter.h"
#include "support/tiny_decoder.h"

namespace isoline::verify {
namespace {

namespace cpu = backends::cpu;
using test::AdapterShape;
using testing::StartsWith;

const backends::Capacity kAdapterCapacity{.tokens = 8, .outputs = 8, .blocks = 2};
constexpr std::array<TokenId, 4> kAdapterPrompt{5, 17, 70, 9};

struct Base {
  DType dtype;
  const char* format;
};
constexpr std::array kBases{Base{DType::kF32, "Plain"}, Base{DType::kBf16, "Plain"},
                            Base{DType::kBf16, "Int4In32"}, Base{DType::kF32, "Int8"}};

class Model {
 public:
  Model(const Base& base, const cpu::Kernels& kernels)
      : graph_(test::with_formats(test::TinyDecoder::build({.biases = true, .qk_norm = true}),
                                  {test::format_named(base.format)})),
        backend_(cpu::make_backend(graph_, {base.dtype, kAdapterCapacity, kernels}, pool_)) {}

  graph::Adapter adapter(const AdapterShape& shape) const {
    return test::random_adapter(graph_, shape);
  }

  std::string verdict(const graph::Adapter& meant, const graph::Adapter& loaded, Depth depth) {
    const AdapterCheck check(*backend_, kAdapterCapacity, 1, meant, *backend_->load(loaded),
                             kAdapterPrompt);
    return test::error_of([&] { check.hold_to_reference(depth, pool_); });
  }

 private:
  ThreadPool pool_{1};
  graph::Graph graph_;
  std::unique_ptr<backends::Backend> backend_;
};

TEST(AdapterCheck, PassesEveryKindOfChangeInEveryFormatWithEveryKernelSet) {
  // Odd ranks are padded, and the largest takes more than a panel.
  const std::vector<AdapterShape> shapes{
      {.rank = 1},
      {.rank = 8, .stored = DType::kBf16},
      {.rank = 67, .gains = true, .stored = DType::kF16},
      {.biases = true},
      {.weights = true, .stored = DType::kBf16},
      {.rank = 3, .gains = true, .biases = true, .weights = true}};
  for (const cpu::Kernels* kernels : cpu::supported_kernels()) {
    for (const Base& base : kBases) {
      Model model(base, *kernels);
      for (size_t i = 0; i < shapes.size(); ++i) {
        const graph::Adapter adapter = model.adapter(shapes[i]);
        EXPECT_EQ(model.verdict(adapter, adapter, Depth::kFull), "(no error)")
            << name_of(base.dtype) << ", " << base.format << ", shape " << i;
      }
    }
  }
}

// `plant` changes what is loaded for one node, and leaves what is meant.
void expect_caught(const std::vector<std::string>& nodes, Depth depth,
                   const std::function<void(graph::LoraDelta&)>& plant) {
  for (const Base& base : kBases) {
    Model model(base, cpu::select_kernels());
    const graph::Adapter meant = model.adapter({.rank = 5, .gains = true, .biases = true});
    for (const std::string& node : nodes) {
      graph::Adapter loaded = meant;
      plant(loaded.deltas.at(node));
      EXPECT_THAT(model.verdict(meant, loaded, depth),
                  StartsWith("self-check failed at " + node + " "))
          << name_of(base.dtype) << ", " << base.format;
    }
  }
}

const std::vector<std::string> kNodes{"embed", "0.q", "1.v", "1.o", "0.down", "head"};

TEST(AdapterCheck, NamesTheOpWithAWrongScale) {
  expect_caught(kNodes, Depth::kQuick,
                [](graph::LoraDelta& change) { change.low_rank->scale *= 2; });
}

TEST(AdapterCheck, NamesTheOpWithoutItsGains) {
  expect_caught(kNodes, Depth::kQuick,
                [](graph::LoraDelta& change) { change.low_rank->gains = {}; });
}

TEST(AdapterCheck, NamesTheOpWithoutItsBias) {
  expect_caught({"0.k", "1.o", "head"}, Depth::kQuick,
                [](graph::LoraDelta& change) { change.bias.reset(); });
}

TEST(AdapterCheck, NamesTheExpertsOfAHybridWithAWrongScale) {
  const graph::Graph graph = test::TinyDecoder::build({.moe = {2, 2}, .delta = {0b01}});
  const cpu::Options options =
      test::sized_for(graph, {DType::kBf16, {}, cpu::select_kernels()}, 8, 8);
  ThreadPool pool(1);
  const auto backend = cpu::make_backend(graph, options, pool);
  const graph::Adapter meant = test::random_adapter(graph, {.rank = 5});
  const auto verdict = [&](const std::string& node, float factor) {
    graph::Adapter loaded = meant;
    loaded.deltas.at(node).low_rank->scale *= factor;
    const AdapterCheck check(*backend, options.capacity, 0, meant, *backend->load(loaded),
                             kAdapterPrompt);
    return test::error_of([&] { check.hold_to_reference(Depth::kQuick, pool); });
  };
  EXPECT_EQ(verdict("0.expert1.up", 1), "(no error)");
  EXPECT_THAT(verdict("0.expert1.up", 2), StartsWith("self-check failed at 0.acts "));
  EXPECT_THAT(verdict("1.expert0.down", 2), StartsWith("self-check failed at 1.downs "));
}

// Only two channels are wrong, which a sample may miss.
TEST(AdapterCheck, NamesTheOpWithSwappedRows) {
  expect_caught(kNodes, Depth::kFull, [](graph::LoraDelta& change) {
    graph::Weight& up = change.low_rank->up;
    Matrix rows = up.read_rows(0, up.rows());
    std::ranges::swap_ranges(rows.row(2), rows.row(3));
    up = checkpoint::weight_of(up.name(), std::move(rows));
  });
}

}  // namespace
}  // namespace isoline::verify
