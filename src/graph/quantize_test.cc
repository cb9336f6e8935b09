#include "graph/quantize.h"

#include <gmock/gmock.h>

#include "support/tiny_decoder.h"

namespace isoline::graph {
namespace {

using checkpoint::Code;
using checkpoint::Granularity;
using ::testing::ElementsAre;

constexpr const char* kPlain = "bfloat16";
constexpr const char* kInt8 = "rotated int8";
constexpr const char* kInt4 = "rotated int4";

// The formats of the table, of the first and the last layer's last matrix, and of the head.
std::vector<std::string> formats_after(const Recipe& recipe, bool tied = false) {
  std::vector<std::string> formats;
  const Graph graph = quantize(test::TinyDecoder::build({.tied = tied}), recipe);
  for (const Node& node : graph.nodes) {
    if (node.name == "embed" || node.name.ends_with("down") || node.name == "head") {
      formats.push_back(matrix_of(node)->format());
    }
  }
  return formats;
}

TEST(Quantize, LeavesTheVocabularyUnlessAsked) {
  EXPECT_THAT(formats_after({{Code::kE4m3, Granularity::kChannel}}),
              ElementsAre(kPlain, "fp8", "fp8", kPlain));
  EXPECT_THAT(formats_after({{Code::kUint8, Granularity::kRotated}, true}),
              ElementsAre(kInt8, kInt8, kInt8, kInt8));
}

TEST(Quantize, KeepsEightBitsForTheHeadAndForATableTiedToIt) {
  const Recipe recipe{{Code::kUint4, Granularity::kRotated}, true};
  EXPECT_THAT(formats_after(recipe), ElementsAre(kInt4, kInt4, kInt4, kInt8));
  EXPECT_THAT(formats_after(recipe, true), ElementsAre(kInt8, kInt4, kInt4, kInt8));
}

TEST(Quantize, LinearsOfOneInputShareTheirBalanceAndTheHeadHasNone) {
  const Graph graph =
      quantize(test::TinyDecoder::build({}), {{Code::kUint8, Granularity::kRotated}, true});
  const auto balance = [&](std::string_view name) {
    return matrix_of(*std::ranges::find(graph.nodes, name, &Node::name))
        ->quantization()
        ->column_factors;
  };
  EXPECT_NE(balance("0.q"), nullptr);
  EXPECT_EQ(balance("0.q"), balance("0.v"));
  EXPECT_NE(balance("0.q"), balance("0.gate"));
  EXPECT_EQ(balance("head"), nullptr);
}

TEST(Quantize, LeavesTheModulesToKeepAndATableTiedToOne) {
  const Recipe recipe{{Code::kUint8, Granularity::kRotated}, true, {"1.do", "head"}};
  EXPECT_THAT(formats_after(recipe), ElementsAre(kInt8, kInt8, kPlain, kPlain));
  EXPECT_THAT(formats_after(recipe, true), ElementsAre(kPlain, kInt8, kPlain, kPlain));
}

}  // namespace
}  // namespace isoline::graph
