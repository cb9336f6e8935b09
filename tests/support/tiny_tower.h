#pragma once

#include "backends/interface/patch_step.h"
#include "checkpoint/dummy.h"
#include "graph/builder.h"

namespace isoline::test {

// A vision tower of two blocks on random weights, with a merger after each.
inline graph::Graph tiny_tower(size_t head_size = 12, DType stored = DType::kBf16) {
  constexpr size_t kPixels = 27;
  const size_t hidden = 3 * head_size;
  graph::Builder builder;
  const auto weight = [&](const std::string& name, size_t rows, size_t columns) {
    return checkpoint::random_weight(name, stored, rows, columns);
  };
  const auto linear = [&](const std::string& name, graph::ValueId x, size_t outputs) {
    return builder.linear(
        name, x, {weight(name, outputs, builder.width(x)), weight(name + ".bias", 1, outputs)});
  };
  const auto norm = [&](const std::string& name, graph::ValueId x) {
    const size_t size = builder.width(x);
    return builder.norm(name, x,
                        {weight(name, 1, size), 1e-4F, 0, graph::Norm::Kind::kLayer,
                         weight(name + ".bias", 1, size)});
  };
  auto rotary = std::make_shared<graph::Rotary>();
  for (size_t j = 0; j < head_size / 2; ++j) {
    rotary->frequencies.push_back(1 / static_cast<float>(1 + j));
    rotary->axes.push_back(static_cast<uint8_t>(1 + j % 2));
  }

  graph::ValueId x = linear("embed", builder.input("pixels", {0, kPixels}), hidden);
  x = builder.add("placed", x, builder.input("positions", {kPixels, hidden}));
  std::vector<graph::ValueId> outputs;
  for (const std::string block : {"0.", "1."}) {
    const graph::ValueId y = norm(block + "norm", x);
    const auto turned = [&](const std::string& name) {
      return builder.rope(name + "_rope", linear(name, y, hidden), {rotary, head_size});
    };
    const graph::ValueId q = turned(block + "q");
    const graph::ValueId k = turned(block + "k");
    const graph::ValueId mixed =
        builder.attention(block + "attend", q, k, linear(block + "v", y, hidden),
                          {.head_size = head_size, .causal = false});
    x = builder.add(block + "add", x, linear(block + "o", mixed, hidden));
    const graph::ValueId joined =
        norm(block + "merge", builder.patch_merge(block + "join", x, {4}));
    outputs.push_back(
        builder.unary(block + "gelu", linear(block + "fc", joined, 67),
                      {outputs.empty() ? ActivationFn::kGeluByTanh : ActivationFn::kGelu}));
  }
  return builder.finish(builder.concat("outputs", outputs));
}

// For a random encoder input of this many tokens.
inline Matrix features_of(backends::Backend& backend, const graph::Graph& tower, size_t rows,
                          size_t columns) {
  backends::PatchStep encoder_input(tower, rows, columns);
  encoder_input.fill_at_random();
  const MatrixView view = backend.run(encoder_input.step(), {});
  Matrix features;
  for (size_t row = 0; row < view.rows; ++row) features.append(view.row(row));
  return features;
}

}  // namespace isoline::test
