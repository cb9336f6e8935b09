#pragma once

#include <algorithm>
#include <map>
#include <string>
#include <vector>

#include "checkpoint/dummy.h"
#include "graph/graph.h"
#include "support/numbers.h"

// Turns any graph into a quantized one, on random codes.
namespace isoline::test {

using checkpoint::Code;

inline constexpr size_t kWholeRow = SIZE_MAX;

// A quantization for a matrix of any size.
struct Format {
  const char* name;
  std::optional<Code> code;  // None leaves the matrix as it is.
  size_t group = kWholeRow;
  DType scale_type = DType::kF32;
  bool has_zeros = false;
  bool has_factors = false;
  bool reordered = false;
  bool has_offsets = false;
  size_t groups_per_scale = 1;
  bool is_rotated = false;  // What is not given then follows from the code.

  checkpoint::Quantization for_columns(size_t columns) const {
    if (is_rotated) {
      checkpoint::Quantization format = checkpoint::rotated_format(*code);
      if (group != kWholeRow) format.group = group;
      return format;
    }
    checkpoint::Quantization format{*code, std::min(group, columns), scale_type, has_zeros,
                                    has_factors};
    format.has_offsets = has_offsets;
    format.groups_per_scale = groups_per_scale;
    if (!reordered) return format;
    Numbers numbers(columns);
    std::vector<uint32_t> groups(columns);
    for (size_t k = 0; k < columns; ++k) {
      groups[k] = static_cast<uint32_t>(k / format.group);
      std::swap(groups[k], groups[numbers.below(k + 1)]);
    }
    format.reordering = std::make_shared<const std::vector<uint32_t>>(std::move(groups));
    return format;
  }
};

// Neighbours meet in a fused group, and some differ in just one thing that their inputs depend on.
inline const std::vector<Format> kFormats{
    {"Int8", Code::kUint8},
    {"Int8WithZeros", Code::kUint8, kWholeRow, DType::kBf16, true},
    {"Int8In32", Code::kUint8, 32, DType::kF16, false, true},
    {"Int4In32", Code::kUint4, 32, DType::kE4m3, false, true},
    {"Int4In24", Code::kUint4, 24, DType::kBf16},
    {"Int4In24Reordered", Code::kUint4, 24, DType::kF16, false, false, true},
    {"Int4In128WithZeros", Code::kUint4, 128, DType::kF16, true},
    {"Plain"},
    {"Int8In13ReorderedWithZeros", Code::kUint8, 13, DType::kF32, true, false, true},
    {"Nvfp4", Code::kE2m1, 16, DType::kE4m3, false, true},
    {"Mxfp4", Code::kE2m1, 32, DType::kBf16},
    {"Fp8", Code::kE4m3},
    {"Fp8In24", Code::kE4m3, 24},
    {"Fp8In128", Code::kE4m3, 128},
    {"Q4K", Code::kUint4, 32, DType::kF16, false, false, false, true, 8},
    {"Q41", Code::kUint4, 32, DType::kF16, false, false, false, true},
    {"Q5KReordered", Code::kUint5, 32, DType::kF16, false, false, true, true, 8},
    {"Q50", Code::kUint5, 32, DType::kF16},
    {"Q6K", Code::kUint6, 16, DType::kF16, false, false, false, false, 16},
    {"Q3K", Code::kUint3, 16, DType::kF16, false, false, false, false, 16},
    {"Q2K", Code::kUint3, 16, DType::kF16, false, false, false, true, 16},
    {"Iq4Xs", Code::kIq4, 32, DType::kF16, false, false, false, false, 8},
    {"Q80", Code::kUint8, 32, DType::kF16},
    {.name = "RotatedInt8", .code = Code::kUint8, .is_rotated = true},
    {.name = "RotatedInt4", .code = Code::kUint4, .is_rotated = true},
    {"Int4In128Reordered", Code::kUint4, 128, DType::kBf16, false, false, true},
    {"Int4", Code::kUint4},
    {.name = "RotatedInt8In512", .code = Code::kUint8, .group = 512, .is_rotated = true},
};

inline Format format_named(std::string_view name) {
  return kFormats.at(std::ranges::find(kFormats, name, &Format::name) - kFormats.begin());
}

// `weight` is quantized. change(codes, rows) sees whatever is read from it.
template <typename Edit>
graph::Weight edit_codes(const graph::Weight& weight, const Edit& change) {
  return {weight.name(), *weight.quantization(), weight.rows(), weight.columns(),
          [=](checkpoint::Rows rows) {
            checkpoint::QuantizedRows codes = weight.read_codes(rows);
            change(codes, rows);
            return codes;
          }};
}

// Of the name and shape of `plain`. A row that starts with NaN there is NaN here.
inline graph::Weight random_like(const graph::Weight& plain, const Format& format) {
  if (!format.code) return plain;
  const graph::Weight weight = checkpoint::random_weight(
      plain.name(), format.for_columns(plain.columns()), plain.rows(), plain.columns());
  return edit_codes(weight, [=](checkpoint::QuantizedRows& codes, checkpoint::Rows rows) {
    const Matrix values = plain.read_rows(rows);
    for (size_t i = 0; i < rows.size(); ++i) {
      if (std::isnan(values.row(i)[0])) std::ranges::fill(codes.scales.row(i), kNan);
    }
    if (format.has_factors) codes.divisor = 1.3F;
  });
}

// Replaces each matrix by replace(matrix), once however often it is used.
template <typename Replace>
graph::Graph with_matrices(graph::Graph graph, const Replace& replace) {
  std::map<std::string, graph::Weight> done;
  const auto visit = [&](graph::Weight& matrix) {
    if (!done.contains(matrix.name())) done.emplace(matrix.name(), replace(matrix));
    matrix = done.at(matrix.name());
  };
  for (graph::Node& node : graph.nodes) {
    if (auto* embedding = std::get_if<graph::Embedding>(&node.op)) visit(embedding->table);
    if (auto* linear = std::get_if<graph::Linear>(&node.op)) visit(linear->weight);
    node.op = with_experts(
        node.op, [&](graph::Node& expert) { visit(std::get<graph::Linear>(expert.op).weight); });
  }
  return graph;
}

// The matrices take the formats in turn, from `first` on.
inline graph::Graph with_formats(graph::Graph graph, const std::vector<Format>& formats,
                                 size_t first = 0) {
  return with_matrices(std::move(graph), [&](const graph::Weight& matrix) {
    return random_like(matrix, formats[first++ % formats.size()]);
  });
}

// No two of a cache's scales are alike, and none is a power of two.
inline graph::Graph with_cache_scales(graph::Graph graph) {
  for (graph::KvCache& cache : graph.caches) {
    for (size_t head = 0; head < cache.heads; ++head) {
      cache.scales.keys.push_back(0.03F * static_cast<float>(1 + 4 * head));
      cache.scales.values.push_back(0.11F / static_cast<float>(1 + 4 * head));
    }
  }
  return graph;
}

}  // namespace isoline::test
