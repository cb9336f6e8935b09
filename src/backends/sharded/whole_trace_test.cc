#include "backends/sharded/whole_trace.h"

#include <gmock/gmock.h>

#include <cmath>

#include "support/errors.h"
#include "support/tiny_decoder.h"

namespace isoline::backends::sharded {
namespace {

// Rank 0 has made a channel as 1 and rank 1 as `copy`, each beside a channel that is 4.
std::string verdict_on(float copy, const Rounding& rounding) {
  const graph::Graph graph = test::TinyDecoder::build({});
  const auto record = [&](float element) {
    collective::Writer out;
    out.put(graph.logits).put_all(std::vector<size_t>{0, 1}).put_all(std::vector{element, 4.0F});
    return out;
  };
  const collective::Writer first = record(1);
  const collective::Writer second = record(copy);
  const Observer nobody;
  WholeTrace trace(graph, {}, rounding, "test", nobody);
  return test::error_of([&] { trace.add(std::array{first.bytes(), second.bytes()}); });
}

TEST(WholeTrace, CopiesDifferOnlyByACompilersRoundoff) {
  const auto refused = testing::HasSubstr("ranks 0 and 1 disagree");
  const float next = std::nextafter(1.0F, 2.0F);
  EXPECT_EQ(verdict_on(1, {}), "(no error)");
  EXPECT_THAT(verdict_on(next, {}), refused);

  const Rounding floats{.keeps_bits = false};
  EXPECT_EQ(verdict_on(next, floats), "(no error)");
  EXPECT_THAT(verdict_on(1.0001F, floats), refused);
  EXPECT_THAT(verdict_on(NAN, floats), refused);
  EXPECT_THAT(verdict_on(INFINITY, floats), refused);

  const Rounding halves{.operands = DType::kBf16, .keeps_bits = false};
  EXPECT_EQ(verdict_on(1.005F, halves), "(no error)");
  EXPECT_THAT(verdict_on(1.02F, halves), refused);
}

}  // namespace
}  // namespace isoline::backends::sharded
