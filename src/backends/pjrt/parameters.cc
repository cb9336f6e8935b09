#include "backends/pjrt/parameters.h"

#include <algorithm>
#include <cstring>

#include "backends/pjrt/lowering/numbers.h"
#include "base/overloaded.h"

namespace isoline::backends::pjrt {
namespace {

using checkpoint::Quantization;
using graph::Weight;

constexpr size_t kRowsAtOnce = 256;

// The op's own matmul, or each expert's. An embedding counts as one without a bias.
std::vector<graph::Linear> matmuls_of(const graph::Op& op) {
  if (const auto* table = std::get_if<graph::Embedding>(&op)) {
    return {{table->table, std::nullopt, table->low_rank}};
  }
  if (const auto* linear = std::get_if<graph::Linear>(&op)) return {*linear};
  std::vector<graph::Linear> matmuls;
  for (const graph::Node& expert : experts_of(op)) matmuls.push_back(*expert.as<graph::Linear>());
  return matmuls;
}

template <typename T>
void copy_to(std::span<std::byte> out, size_t first, const T& values) {
  std::ranges::copy(std::as_bytes(std::span(values)), &out[first * sizeof values[0]]);
}

// IQ4's levels are looked up on the host.
checkpoint::Code uploaded_code(checkpoint::Code code) {
  return code == checkpoint::Code::kIq4 ? checkpoint::Code::kUint8 : code;
}

size_t uploaded_bytes(checkpoint::Code code, size_t columns) {
  return bits_of(uploaded_code(code)) <= 4 ? ceil_div(columns, 2) : columns;
}

// The host's copies of a stack's parts that have a row for each of its rows.
struct HostCodes {
  void append(const Quantization& format, checkpoint::QuantizedRows rows, size_t columns) {
    const size_t width = uploaded_bytes(format.code, columns);
    if (format.code == checkpoint::Code::kIq4) {
      for (uint8_t& code : rows.codes) code = checkpoint::kIq4Levels[code];
    }
    for (size_t row = 0; row < rows.scales.rows(); ++row) {
      const uint8_t* own = &rows.codes[row * columns];
      const auto low = codes.insert(codes.end(), own, own + width);
      for (size_t k = width; k < columns; ++k) {
        low[static_cast<ptrdiff_t>(k - width)] |= static_cast<uint8_t>(own[k] << 4U);
      }
      for (size_t group = 0; group < format.groups(columns); ++group) {
        scales.push_back(rows.scale_of(format, row, group));
        if (format.has_offsets) offsets.push_back(rows.offset_of(format, row, group));
      }
    }
    zeros.insert(zeros.end(), rows.zeros.begin(), rows.zeros.end());
    zeros.resize(scales.size(), middle_of(format.code));
  }

  std::vector<uint8_t> codes;
  std::vector<float> scales;
  std::vector<float> offsets;
  std::vector<uint8_t> zeros;
};

}  // namespace

Parameters ParameterLoader::load(const graph::Graph& graph) {
  Parameters parameters;
  for (const graph::Node& node : graph.nodes) {
    const Weight* matrix = node.layer ? nullptr : matrix_of(node);
    const bool is_tied = matrix != nullptr && tied_.contains(matrix->name());
    NodeParameters own = load_node(graph, node.op, is_tied ? &tied_[matrix->name()] : nullptr);
    if (matrix != nullptr) tied_[matrix->name()] = own.matrices;
    parameters[&node] = std::make_shared<const NodeParameters>(std::move(own));
  }
  return parameters;
}

Parameters ParameterLoader::adapt(const graph::Graph& graph, const Parameters& base,
                                  const graph::Adapter& adapter) {
  const auto replaces_weight = [&](const graph::Node& node) {
    return adapter.find(node) != nullptr && adapter.find(node)->weight;
  };
  Parameters parameters = base;
  for (const graph::Node& node : graph.nodes) {
    if (!adapter.affects(node)) continue;
    const bool is_new =
        replaces_weight(node) || std::ranges::any_of(experts_of(node.op), replaces_weight);
    parameters[&node] = std::make_shared<const NodeParameters>(
        load_node(graph, adapter.apply(node), is_new ? nullptr : &base.at(&node)->matrices));
  }
  return parameters;
}

NodeParameters ParameterLoader::load_node(const graph::Graph& graph, const graph::Op& op,
                                          const MatrixStack* known) {
  NodeParameters out;
  const auto vector = [&](const Weight& weight) {
    return floats({1, weight.columns()}, [&](size_t /*index*/) { return weight.read_all(); });
  };
  const Overloaded visitor{
      [&](const graph::Norm& norm) {
        out.first =
            floats({1, norm.weight.columns()}, [&](size_t /*index*/) { return norm.gains(); });
        if (norm.bias) out.bias = vector(*norm.bias);
      },
      [&](const graph::PositionEmbedding& positions) {
        const Weight& table = positions.table;
        out.first = floats({1, table.rows(), table.columns()},
                           [&](size_t /*index*/) { return table.read_all(); });
      },
      [&](const graph::Clamp& clamp) {
        out.first = vector(clamp.low);
        out.second = vector(clamp.high);
      },
      [&](const graph::TopKRouter& router) {
        if (router.bias) out.bias = vector(*router.bias);
        if (router.expert_scales) out.first = vector(*router.expert_scales);
      },
      [&](const graph::Convolution& convolution) {
        const Weight& taps = convolution.taps;
        out.first = floats({1, taps.rows(), taps.columns()},
                           [&](size_t /*index*/) { return taps.read_all(); });
      },
      [&](const graph::GatedDelta& delta) {
        out.first = vector(delta.log_rates);
        out.second = vector(delta.step_biases);
      },
      [&](const graph::Attention& attention) {
        const graph::KvCache& cache = graph.caches[attention.cache];
        if (attention.sinks) out.bias = vector(*attention.sinks);
        if (!is_float8(rounding_.cache)) return;
        out.first = floats({cache.heads, 1},
                           [&](size_t head) { return std::vector{cache.scales.key(head)}; });
        out.second = floats({cache.heads, 1},
                            [&](size_t head) { return std::vector{cache.scales.value(head)}; });
      },
      [&](const auto& /*other*/) { load_products(op, known, out); },
  };
  std::visit(visitor, op);
  return out;
}

void ParameterLoader::load_products(const graph::Op& op, const MatrixStack* known,
                                    NodeParameters& out) {
  const std::vector<graph::Linear> matmuls = matmuls_of(op);
  if (matmuls.empty()) return;
  std::vector<Weight> weights;
  std::vector<std::optional<graph::LowRank>> low_ranks;
  bool has_bias = false;
  for (const graph::Linear& matmul : matmuls) {
    weights.push_back(matmul.weight);
    low_ranks.push_back(matmul.low_rank);
    has_bias = has_bias || matmul.bias;
  }
  out.matrices = known != nullptr ? *known : stack(weights);

  const bool is_table = std::holds_alternative<graph::Embedding>(op);
  const size_t inputs = is_table ? weights[0].rows() : weights[0].columns();
  const size_t outputs = is_table ? weights[0].columns() : weights[0].rows();
  if (rank_ > 0) out.low_rank = stack_low_ranks(low_ranks, inputs, outputs, is_table);
  // An adapter may bring a bias.
  if (!has_bias && (rank_ == 0 || is_table)) return;
  out.bias = floats({matmuls.size(), 1, outputs}, [&](size_t i) {
    return matmuls[i].bias ? matmuls[i].bias->read_all() : std::vector<float>(outputs);
  });
}

MatrixStack ParameterLoader::stack(const std::vector<Weight>& weights) {
  const auto kind_of = [](const Weight& weight) {
    const std::optional<Quantization>& format = weight.quantization();
    const Quantization own = format.value_or(Quantization{});
    return std::tuple(weight.dtype(), own.code, own.group, own.has_offsets, own.is_rotated);
  };
  const Weight& first = weights[0];
  const bool are_alike = std::ranges::all_of(
      weights, [&](const Weight& weight) { return kind_of(weight) == kind_of(first); });
  if (are_alike && first.quantization()) return stack_quantized(weights);

  // Experts in a mixture of formats have only float32 in common.
  Weights rounded;
  for (const Weight& weight : weights) {
    rounded.emplace_back(weight.rounded_to(rounding_.weights.value_or(weight.dtype())));
  }
  return stack_plain(rounded, first.rows(), first.columns(),
                     are_alike ? rounded[0]->dtype() : DType::kF32);
}

MatrixStack ParameterLoader::stack_plain(const Weights& weights, size_t rows, size_t columns,
                                         DType dtype) {
  // A matmul takes bfloat16 as it is, and a cast would be a copy.
  const Element element = dtype == DType::kBf16 ? Element::kBf16 : storage_of(dtype);
  const TensorType type{element, {weights.size(), rows, columns}};
  const auto fill = [&](std::span<std::byte> out) {
    std::vector<std::byte> some;
    const size_t row_bytes = columns * size_of(dtype);
    for (size_t i = 0; i < weights.size(); ++i) {
      for (size_t row = 0; weights[i] && row < weights[i]->rows(); row += kRowsAtOnce) {
        const size_t count = std::min(kRowsAtOnce, weights[i]->rows() - row);
        weights[i]->read_rows(row, count, dtype, some);
        for (size_t j = 0; j < count; ++j) {
          const size_t size = some.size() / count;
          std::memcpy(&out[(i * rows + row + j) * row_bytes], &some[j * size], size);
        }
      }
    }
  };
  MatrixStack result{columns, dtype};
  const bool is_empty =
      std::ranges::none_of(weights, [](const auto& each) { return each.has_value(); });
  if (is_empty && !zeros_.contains(type)) zeros_[type] = upload(type, fill);
  result.values = is_empty ? zeros_[type] : upload(type, fill);
  return result;
}

MatrixStack ParameterLoader::stack_quantized(const std::vector<Weight>& weights) {
  const size_t count = weights.size();
  const size_t rows = weights[0].rows();
  const size_t columns = weights[0].columns();
  MatrixStack result{columns, DType::kF32, weights[0].quantization()};
  const auto any_has = [&](auto Quantization::* member) {
    return std::ranges::any_of(weights, [&](const Weight& weight) {
      return static_cast<bool>(*weight.quantization().*member);
    });
  };
  HostCodes host;
  for (const Weight& weight : weights) {
    for (size_t row = 0; client_ != nullptr && row < rows; row += kRowsAtOnce) {
      const auto some = checkpoint::consecutive_rows(row, std::min(kRowsAtOnce, rows - row));
      host.append(*weight.quantization(), weight.read_codes(some), columns);
    }
  }
  const auto upload_all = [&](Element element, size_t width, const auto& values) {
    return upload({element, {count, rows, width}},
                  [&](std::span<std::byte> out) { copy_to(out, 0, values); });
  };
  const size_t groups = result.format->groups(columns);
  result.format->code = uploaded_code(result.format->code);
  result.values =
      upload_all(Element::kU8, uploaded_bytes(result.format->code, columns), host.codes);
  if (result.format->has_offsets) result.offsets = upload_all(Element::kF32, groups, host.offsets);
  result.scales = upload_all(Element::kF32, groups, host.scales);
  if (any_has(&Quantization::has_zeros))
    result.zeros = upload_all(Element::kU8, groups, host.zeros);
  if (any_has(&Quantization::column_factors)) {
    result.column_factors = floats({count, columns}, [&](size_t i) {
      const checkpoint::ColumnFactors& factors = weights[i].quantization()->column_factors;
      return factors ? factors->get() : std::vector<float>(columns, 1);
    });
  }
  if (any_has(&Quantization::reordering)) {
    result.groups = upload({Element::kI32, {count, columns}}, [&](std::span<std::byte> out) {
      for (size_t i = 0; i < count * columns; ++i) {
        const size_t group = weights[i / columns].quantization()->group_of(i % columns);
        copy_to(out, i, std::array{static_cast<int32_t>(group)});
      }
    });
  }
  return result;
}

LowRankStack ParameterLoader::stack_low_ranks(
    const std::vector<std::optional<graph::LowRank>>& low_ranks, size_t inputs, size_t outputs,
    bool is_table) {
  size_t rank = rank_;
  Weights downs(low_ranks.size());
  Weights ups(low_ranks.size());
  for (size_t i = 0; i < low_ranks.size(); ++i) {
    if (!low_ranks[i]) continue;
    downs[i] = low_ranks[i]->down;
    ups[i] = low_ranks[i]->up;
    rank = std::max(rank, ups[i]->columns());
  }
  const DType dtype = rounding_.weights.value_or(DType::kF32);
  LowRankStack result;
  result.down =
      is_table ? stack_plain(downs, inputs, rank, dtype) : stack_plain(downs, rank, inputs, dtype);
  result.up = stack_plain(ups, outputs, rank, dtype);
  result.scales = floats({low_ranks.size(), 1, 1}, [&](size_t i) {
    return std::vector{low_ranks[i] ? low_ranks[i]->scale : 0};
  });
  result.gains = floats({low_ranks.size(), 1, outputs}, [&](size_t i) {
    const bool has_gains = low_ranks[i] && !low_ranks[i]->gains.empty();
    return has_gains ? low_ranks[i]->gains : std::vector<float>(outputs, 1);
  });
  return result;
}

// `read` gives what lies at each index of the first axis.
Parameter ParameterLoader::floats(Dims dims,
                                  const std::function<std::vector<float>(size_t)>& read) {
  const size_t count = dims[0];
  return upload({Element::kF32, std::move(dims)}, [&](std::span<std::byte> out) {
    for (size_t i = 0; i < count; ++i)
      copy_to(out, i * out.size() / sizeof(float) / count, read(i));
  });
}

Parameter ParameterLoader::upload(TensorType type, const Fill& fill) {
  bytes_ += type.bytes();
  if (client_ == nullptr) return {std::move(type), nullptr};
  std::vector<std::byte> host(type.bytes());
  fill(host);
  Buffer buffer = client_->upload(type, host.data(), device_);
  return {std::move(type), std::move(buffer)};
}

}  // namespace isoline::backends::pjrt
