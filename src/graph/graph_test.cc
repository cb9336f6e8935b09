#include "graph/graph.h"

#include <gmock/gmock.h>

#include <functional>
#include <set>

#include "checkpoint/dummy.h"
#include "graph/builder.h"
#include "graph/fuse.h"
#include "graph/select_early.h"
#include "support/errors.h"
#include "support/property.h"
#include "support/tiny_decoder.h"

namespace isoline::graph {
namespace {

using test::TinyDecoder;
using ::testing::ElementsAre;
using Pattern = Group::Pattern;

Weight weight(size_t rows, size_t columns) {
  return checkpoint::random_weight("weight", DType::kF32, rows, columns);
}

Rope rope_of(size_t head_size) {
  return {std::make_shared<Rotary>(Rotary{std::vector<float>(head_size / 2)}), head_size};
}

// A graph in the making, which starts from a value `x` of width 12.
struct Sketch : Builder {
  ValueId project(const std::string& name, ValueId input, size_t outputs = 12) {
    return linear(name, input, {weight(outputs, width(input))});
  }
  Graph end_with(ValueId last) { return finish(select_outputs("outputs", last)); }

  ValueId x = embedding("x", {weight(5, 12)});
};

TEST(Builder, RefusesAnOpThatDoesNotFitByName) {
  Sketch s;
  const ValueId x = s.x;
  const ValueId eight = s.project("eight", x, 8);
  const ValueId selected = s.select_outputs("selected", x);
  const std::vector<std::pair<std::function<void()>, std::string>> cases{
      {[&] { s.norm("op", x, {weight(1, 5), 0}); }, "the weight's size (5) does not divide 12"},
      {[&] { s.linear("op", x, {weight(3, 8)}); }, "the weight takes 8 inputs, and is given 12"},
      {[&] { s.linear("op", x, {weight(3, 12), weight(1, 4)}); }, "4 biases for 3 outputs"},
      {[&] { s.rope("op", x, rope_of(8)); }, "the head size (8) does not divide 12"},
      {[&] { s.rope("op", x, {rope_of(4).rotary, 3}); },
       "2 frequencies cannot turn a head of 3 elements in pairs"},
      {[&] { s.attention("op", x, x, eight, {4}); }, "widths 12 and 8 differ"},
      {[&] { s.attention("op", x, eight, eight, {6}); }, "the head size (6) does not divide 8"},
      {[&] { s.attention("op", x, x, x, {0}); }, "the head size (0) does not divide 12"},
      {[&] { s.attention("op", x, x, x, {4, 0}); }, "the window is empty"},
      {[&] { s.attention("op", x, eight, eight, {4}); },
       "the number of key-value heads (2) does not divide 3"},
      {[&] { s.glu("op", x, eight); }, "widths 12 and 8 differ"},
      {[&] { s.add("op", x, selected); }, "the inputs' rows differ"},
      {[&] { s.rope("op", selected, rope_of(4)); }, "cannot follow select_outputs"},
      {[&] { s.attention("op", selected, x, x, {4}); }, "cannot follow select_outputs"},
      {[&] { s.attention("op", x, selected, selected, {4}); }, "cannot follow select_outputs"},
      {[&] { s.select_outputs("op", selected); }, "cannot follow select_outputs"},
  };
  for (const auto& [build, problem] : cases) EXPECT_EQ(test::error_of(build), "op: " + problem);
  EXPECT_EQ(test::error_of([&] { s.finish(x); }), "the logits must follow select_outputs");
}

TEST(Builder, RefusesExpertsAndRecurrencesThatDoNotFit) {
  Sketch s;
  const ValueId x = s.x;
  const ValueId four = s.project("four", x, 4);
  const ValueId five = s.project("five", x, 5);
  const ValueId selected = s.select_outputs("selected", x);
  const ValueId routes = s.route("route", four, {2, true});
  const auto experts = [](size_t count, size_t columns) {
    return std::vector(count, Expert{"op", weight(3, columns)});
  };
  const auto delta = [&](const DeltaInputs& inputs, size_t key_heads, size_t rates = 4) {
    s.gated_delta("op", inputs, key_heads, weight(1, rates), weight(1, 4));
  };
  const std::vector<std::pair<std::function<void()>, std::string>> cases{
      {[&] { s.route("op", four, {0, true}); }, "cannot choose 0 of 4 experts"},
      {[&] { s.route("op", four, {5, true}); }, "cannot choose 5 of 4 experts"},
      {[&] { s.dispatch("op", x, routes, experts(3, 12)); },
       "route does not choose among its 3 experts"},
      {[&] { s.dispatch("op", x, four, experts(12, 12)); },
       "four does not choose among its 12 experts"},
      {[&] { s.dispatch("op", x, routes, experts(4, 6)); }, "the weight is 3 by 6, not 3 by 12"},
      {[&] { s.dispatch("op", selected, routes, experts(4, 12)); }, "the inputs' rows differ"},
      {[&] { s.combine("op", x, routes, experts(4, 12)); }, "the weight is 3 by 12, not 3 by 6"},
      {[&] { s.combine("op", five, routes, experts(4, 2)); },
       "the number of a token's experts (2) does not divide 5"},
      {[&] { s.slice("op", x, {5, 0, 1}); }, "the period (5) does not divide 12"},
      {[&] { s.slice("op", x, {6, 4, 3}); }, "3 columns from 4 are not within 6"},
      {[&] { s.mul("op", four, x); }, "widths 4 and 12 differ"},
      {[&] { s.convolution("op", x, weight(8, 4)); },
       "there are taps for 8 channels, and it is given 12"},
      {[&] { s.convolution("op", selected, weight(12, 4)); }, "cannot follow select_outputs"},
      {[&] { delta({x, x, selected, four, four}, 2); }, "cannot follow select_outputs"},
      {[&] { delta({x, four, x, four, four}, 2); }, "widths 12 and 4 differ"},
      {[&] { delta({x, x, x, five, four}, 2); }, "widths 5 and 4 differ"},
      {[&] { delta({x, x, x, four, four}, 3); }, "the number of key heads (3) does not divide 4"},
      {[&] { delta({five, five, x, four, four}, 2); },
       "the number of key heads (2) does not divide 5"},
      {[&] { delta({x, x, five, four, four}, 2); },
       "the number of value heads (4) does not divide 5"},
      {[&] { delta({x, x, x, four, four}, 2, 3); }, "each of 4 heads needs one rate and one bias"},
  };
  for (const auto& [build, problem] : cases) EXPECT_EQ(test::error_of(build), "op: " + problem);
}

TEST(Builder, ADeltaNetLayerDeclaresTwoStatesAndNoCache) {
  using ::testing::FieldsAre;
  const Graph graph = TinyDecoder::build({.delta = {0b01}});
  EXPECT_THAT(graph.states, ElementsAre(FieldsAre(1, 3, 72), FieldsAre(4, 7, 11)));
  EXPECT_EQ(graph.caches.size(), 1);
}

TEST(Builder, EachAttentionDeclaresItsOwnCache) {
  const auto cache = ::testing::FieldsAre(3, 10, ::testing::_, 0, false);
  EXPECT_THAT(TinyDecoder::build({.heads = 6, .kv_heads = 3}).caches, ElementsAre(cache, cache));
}

TEST(Attention, AWindowCountsTheTokenItself) {
  const Attention op{.window = 3};
  EXPECT_EQ(op.first_visible(2), 0);
  EXPECT_EQ(op.first_visible(3), 1);
  EXPECT_EQ(Attention{}.first_visible(3), 0);
}

TEST(SelectEarly, NarrowsAllThatFollowsTheLastAttention) {
  const Graph graph = select_early(TinyDecoder::build({}));
  std::vector<std::string> narrowed;
  for (const Node& node : graph.nodes) {
    if (graph.values[node.output].axis == Axis::kOutputs) narrowed.push_back(node.name);
  }
  EXPECT_THAT(narrowed, ElementsAre("1.o.select", "1.o", "1.add1.select", "1.add1", "1.norm2",
                                    "1.gate", "1.up", "1.act", "1.down", "1.add2", "norm", "head"));
}

// The names of each group's nodes.
std::vector<std::string> fused(const Graph& graph) {
  std::vector<std::string> groups;
  for (const Group& group : fuse(graph)) {
    std::string& names = groups.emplace_back();
    for (const Node* node : group.nodes) names += (names.empty() ? "" : " ") + node->name;
  }
  return groups;
}

TEST(Fuse, ALayerBecomesSevenGroups) {
  const Graph graph = TinyDecoder::build({.layers = 1, .qk_norm = true});
  EXPECT_THAT(fused(graph),
              ElementsAre("embed", "0.norm1", "0.q 0.k 0.v",
                          "0.q_norm 0.q_rope 0.k_norm 0.k_rope 0.attend", "0.o 0.add1", "0.norm2",
                          "0.gate 0.up 0.act", "0.down 0.add2", "outputs", "norm", "head"));
  std::vector<Pattern> patterns;
  for (const Group& group : fuse(graph)) {
    if (group.pattern != Pattern::kSingle) patterns.push_back(group.pattern);
  }
  EXPECT_THAT(patterns,
              ElementsAre(Pattern::kLinears, Pattern::kAttention, Pattern::kLinearAdd,
                          Pattern::kGatedLinears, Pattern::kLinearAdd, Pattern::kLinears));
}

TEST(Fuse, ARecurrenceTakesInItsSlicesAndExpertsTheirGateAndSum) {
  const Graph graph =
      TinyDecoder::build({.layers = 1, .moe = {.experts = 3, .shared = true}, .delta = {0b1}});
  EXPECT_THAT(
      fused(graph),
      ElementsAre("embed", "0.norm1", "0.qkv 0.z 0.ba", "0.convolve", "0.q 0.k 0.v 0.b 0.a 0.recur",
                  "0.head_norm", "0.gated", "0.o 0.add1", "0.norm2", "0.router", "0.route",
                  "0.share 0.score", "0.gate 0.up 0.act", "0.down", "0.shared",
                  "0.gates 0.ups 0.acts", "0.downs 0.sum", "0.add2", "outputs", "norm", "head"));
}

TEST(Fuse, AttentionTakesInOnlyWhatWorksOnItsOwnHeads) {
  Sketch s;
  const ValueId q = s.rope("wide_rope", s.x, rope_of(12));
  const ValueId k = s.rope("rope", s.norm("wide_norm", s.x, {weight(1, 12), 0}), rope_of(4));
  EXPECT_THAT(fused(s.end_with(s.attention("attend", q, k, s.x, {4}))),
              ElementsAre("x", "wide_rope", "wide_norm", "rope attend", "outputs"));
}

TEST(Fuse, AGateNeedsBothLinearsToShareAnInput) {
  Sketch s;
  const ValueId gate = s.project("gate", s.x);
  const ValueId up = s.project("up", s.project("other", s.x));
  EXPECT_THAT(fused(s.end_with(s.glu("act", gate, up))),
              ElementsAre("x", "gate other", "up", "act", "outputs"));
}

// Any ops in any arrangement, with values that are read many times or never.
Graph pick_graph() {
  Sketch s;
  ValueId last = s.x;
  const auto input = [&] { return last - test::pick(0, std::min<size_t>(last, 3)); };
  for (size_t left = test::pick(0, 14); left > 0; --left) {
    const std::string name = std::to_string(last + 1);
    const std::array in{input(), input(), input()};
    switch (test::pick(0, 11)) {
      case 0: last = s.norm(name, in[0], {weight(1, 4), 0}); break;
      case 1: last = s.rope(name, in[0], rope_of(4)); break;
      case 2: last = s.attention(name, in[0], in[1], in[2], {4}); break;
      case 3: last = s.glu(name, in[0], in[1]); break;
      case 4: last = s.add(name, in[0], in[1]); break;
      case 5: last = s.convolution(name, in[0], weight(12, 2)); break;
      case 6: last = s.slice(name, in[0], {4, 0, 4}); break;
      case 7: last = s.mul(name, in[0], in[1]); break;
      case 8:
        last = s.gated_delta(name, {in[0], in[1], in[2], in[2], in[2]}, 2, weight(1, 12),
                             weight(1, 12));
        break;
      default: last = s.project(name, in[0]);
    }
  }
  return s.end_with(last);
}

// A hash of the expression that gives the logits, leaving out where rows are selected.
size_t meaning_of(const Graph& graph) {
  std::vector<size_t> meanings(graph.values.size());
  for (const Node& node : graph.nodes) {
    std::string call = node.name;
    for (const ValueId input : node.inputs) call += " " + std::to_string(meanings[input]);
    meanings[node.output] = node.as<SelectOutputs>() != nullptr ? meanings[node.inputs[0]]
                                                                : std::hash<std::string>()(call);
  }
  return meanings[graph.logits];
}

TEST(SelectEarly, KeepsTheMeaningOfAnyGraph) {
  test::check_property(1000, [] {
    const Graph original = pick_graph();
    const Graph graph = select_early(original);
    RC_ASSERT(meaning_of(graph) == meaning_of(original));
    const auto has_all_tokens = [&](ValueId id) { return graph.values[id].axis == Axis::kTokens; };
    RC_ASSERT(!has_all_tokens(graph.logits));
    for (const Node& node : graph.nodes) {
      const bool needs_all_tokens =
          is_one_of<Rope, Attention, Convolution, GatedDelta, SelectOutputs>(node.op) ||
          has_all_tokens(node.output);
      for (const ValueId input : node.inputs) RC_ASSERT(has_all_tokens(input) == needs_all_tokens);
    }
  });
}

TEST(Fuse, RunsEachNodeOfAnyGraphOnceAndAfterItsInputs) {
  test::check_property(1000, [] {
    const Graph graph = test::one_in(2) ? pick_graph() : select_early(pick_graph());
    std::set<const Node*> run;
    std::set<ValueId> published;
    for (const Group& group : fuse(graph)) {
      for (const ValueId input : group.inputs) RC_ASSERT(published.contains(input));
      std::set<ValueId> visible(group.inputs.begin(), group.inputs.end());
      for (const Node* node : group.nodes) {
        RC_ASSERT(run.insert(node).second);
        for (const ValueId input : node->inputs) RC_ASSERT(visible.contains(input));
        visible.insert(node->output);
      }
      published.insert(group.outputs.begin(), group.outputs.end());
    }
    RC_ASSERT(run.size() == graph.nodes.size());
    RC_ASSERT(published.contains(graph.logits));
  });
}

}  // namespace
}  // namespace isoline::graph
