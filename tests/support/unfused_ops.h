#pragma once

#include "graph/builder.h"
#include "support/numbers.h"

namespace isoline::test {

// A graph with every general op, alone and behind a linear, in places where no family has it.
inline graph::Graph graph_of_general_ops(bool with_experts) {
  using enum ActivationFn;
  constexpr size_t kWidth = 42;
  constexpr size_t kVocabulary = 71;
  Numbers numbers(1);
  graph::Builder builder;
  size_t count = 0;
  const auto name = [&] { return "op" + std::to_string(count++); };
  const auto weight = [&](size_t rows, size_t columns) {
    Matrix values(rows, columns);
    const float size = rows == 1 ? 1 : 2 / std::sqrt(static_cast<float>(columns));
    std::ranges::transform(numbers.ordinary(rows * columns), values.values().begin(),
                           [&](float x) { return size * x; });
    return checkpoint::weight_of(name(), std::move(values));
  };
  const auto linear = [&](graph::ValueId input, std::optional<size_t> outputs = {}) {
    return builder.linear(name(), input,
                          {weight(outputs.value_or(builder.width(input)), builder.width(input))});
  };

  graph::ValueId x = builder.embedding(name(), {weight(kVocabulary, kWidth)});
  const auto add = [&](graph::ValueId term) {
    const graph::Norm norm{weight(1, kWidth), 1e-4F, 0, graph::Norm::Kind::kLayer};
    x = builder.norm(name(), builder.add(name(), x, term), norm);
  };
  add(builder.scale(name(), x, {3.5F}));
  for (const ActivationFn fn : {kSilu, kSigmoid, kGelu, kGeluByTanh, kQuickGelu}) {
    add(builder.unary(name(), x, {fn}));
    add(builder.unary(name(), linear(x), {fn}));
    add(builder.glu(name(), linear(x), linear(x), {fn}));
    add(builder.glu(name(), linear(x), linear(x), {fn, 0.4F, 1}));
  }
  add(builder.unary(name(), linear(x), {kTanh}));
  const auto bound = [&](float value) {
    Matrix values(1, 1);
    values.row(0)[0] = value;
    return checkpoint::weight_of(name(), std::move(values));
  };
  add(builder.clamp(name(), x, {bound(-0.25F), bound(0.5F)}));
  add(builder.position_embedding(name(), {weight(3, kWidth), 2}));
  add(builder.mul(name(), linear(x), x));
  add(builder.mul(name(), linear(x, 1), x));
  add(builder.norm(name(), x, {weight(1, 14), 1e-4F}));
  const auto rotary = std::make_shared<graph::Rotary>(graph::Rotary{{1, 0.3F, 0.01F}, 1.125F});
  add(builder.rope(name(), x, {rotary, 14}));
  const auto interleaved = std::make_shared<graph::Rotary>(*rotary);
  interleaved->short_distance = 1;
  add(builder.rope(name(), x, {interleaved, 14}));

  const auto experts = [&](size_t rows, size_t columns) {
    std::vector<graph::Expert> all;
    while (all.size() < 5) all.push_back({name(), weight(rows, columns), weight(1, rows)});
    return all;
  };
  for (size_t i = 0; with_experts && i < 2; ++i) {
    const graph::ValueId routes =
        builder.route(name(), builder.unary(name(), linear(x, 5), {kSigmoid}),
                      {.top_k = 2,
                       .renormalize = i == 0,
                       .scoring = graph::TopKRouter::Scoring::kIdentity,
                       .bias = weight(1, 5),
                       .scale = 1.5F});
    const graph::ValueId gate = builder.dispatch(name(), x, routes, experts(13, kWidth));
    const graph::ValueId up = builder.dispatch(name(), x, routes, experts(13, kWidth));
    const graph::ValueId inner = builder.glu(name(), gate, up, {kGelu, i == 0 ? 0.4F : INFINITY});
    add(builder.combine(name(), inner, routes, experts(kWidth, 13)));
  }
  return builder.finish(linear(builder.select_outputs(name(), x), kVocabulary));
}

}  // namespace isoline::test
