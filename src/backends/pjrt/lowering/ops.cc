#include "backends/pjrt/lowering/ops.h"

#include <fmt/format.h>

#include <cmath>

namespace isoline::backends::pjrt {
namespace {

Dims counting(size_t first, size_t end) {
  Dims numbers(end - first);
  std::iota(numbers.begin(), numbers.end(), first);
  return numbers;
}

std::string array_of(const Dims& numbers) {
  return fmt::format("array<i64{}{}>", numbers.empty() ? "" : ": ", fmt::join(numbers, ", "));
}

Dims common_dims(Dims a, Dims b) {
  if (a.size() < b.size()) std::swap(a, b);
  for (size_t i = 1; i <= b.size(); ++i)
    a[a.size() - i] = std::max(a[a.size() - i], b[b.size() - i]);
  return a;
}

// Both as tensors of one type, at least as large as `least`.
Tensors aligned(const Operand& a, const Operand& b, const Dims& least = {}) {
  const Tensor& typed = a.tensor.program != nullptr ? a.tensor : b.tensor;
  const Dims dims = common_dims(common_dims(a.tensor.dims(), b.tensor.dims()), least);
  Tensors both;
  for (const Operand* each : {&a, &b}) {
    const bool is_number = each->tensor.program == nullptr;
    both.push_back(stretch(
        is_number ? typed.program->scalar(typed.element(), each->number) : each->tensor, dims));
  }
  return both;
}

Tensor reduce(std::string_view op, double start, const Tensor& x, size_t axis) {
  Dims dims = x.dims();
  dims.erase(dims.begin() + static_cast<ptrdiff_t>(axis));
  const Tensor first = x.program->scalar(x.element(), start);
  const auto combine = [op](const Tensors& pair) { return Tensors{binary(op, pair[0], pair[1])}; };
  const Tensor result = x.program->op_with_regions("reduce", {x, first}, {{x.element(), dims}},
                                                   "dimensions = " + array_of({axis}),
                                                   {first.type, first.type}, {combine})[0];
  dims = x.dims();
  dims[axis] = 1;
  return reshape(result, dims);
}

Tensors corner_of_row(const Tensor& table, const Tensor& index) {
  Tensors corner(table.rank(), table.program->scalar(Element::kI32, 0));
  corner[0] = index;
  return corner;
}

Dims one_row_of(const Tensor& table) {
  Dims dims = table.dims();
  dims[0] = 1;
  return dims;
}

}  // namespace

Tensor unary(std::string_view op, const Tensor& x) { return x.program->op(op, {x}, x.type); }

Tensor binary(std::string_view op, const Operand& a, const Operand& b) {
  const Tensors both = aligned(a, b);
  return both[0].program->op(op, both, both[0].type);
}

Tensor compare(const Operand& a, std::string_view direction, const Operand& b) {
  const Tensors both = aligned(a, b);
  return both[0].program->op(
      "compare", both, {Element::kBool, both[0].dims()},
      fmt::format("comparison_direction = #stablehlo<comparison_direction {}>", direction));
}

Tensor select(const Tensor& condition, const Operand& a, const Operand& b) {
  const Tensors both = aligned(a, b, condition.dims());
  return condition.program->op("select", {stretch(condition, both[0].dims()), both[0], both[1]},
                               both[0].type);
}

Tensor convert(const Tensor& x, Element element) {
  return x.element() == element ? x : x.program->op("convert", {x}, {element, x.dims()});
}

Tensor bitcast(const Tensor& x, Element element) {
  return x.element() == element ? x : x.program->op("bitcast_convert", {x}, {element, x.dims()});
}

Tensor iota(Program& program, Dims dims, size_t axis) {
  return program.op("iota", {}, {Element::kI32, std::move(dims)},
                    fmt::format("iota_dimension = {} : i64", axis));
}

Tensor filled(Program& program, const TensorType& type, double value) {
  return stretch(program.scalar(type.element, value), type.dims);
}

Tensor reshape(const Tensor& x, Dims dims) {
  return x.dims() == dims ? x : x.program->op("reshape", {x}, {x.element(), std::move(dims)});
}

Tensor stretch(const Tensor& x, const Dims& dims) {
  if (x.dims() == dims) return x;
  return x.program->op(
      "broadcast_in_dim", {x}, {x.element(), dims},
      "broadcast_dimensions = " + array_of(counting(dims.size() - x.rank(), dims.size())));
}

Tensor transpose(const Tensor& x, const Dims& order) {
  Dims dims;
  for (const size_t axis : order) dims.push_back(x.dim(axis));
  return x.program->op("transpose", {x}, {x.element(), dims}, "permutation = " + array_of(order));
}

Tensor slice(const Tensor& x, size_t axis, Range range) {
  if (range.count == x.dim(axis)) return x;
  Dims starts(x.rank());
  Dims ends = x.dims();
  TensorType type = x.type;
  starts[axis] = range.first;
  ends[axis] = range.end();
  type.dims[axis] = range.count;
  return x.program->op("slice", {x}, type,
                       fmt::format("start_indices = {}, limit_indices = {}, strides = {}",
                                   array_of(starts), array_of(ends), array_of(Dims(x.rank(), 1))));
}

Tensor concat(const Tensors& parts, size_t axis) {
  if (parts.size() == 1) return parts[0];
  TensorType type = parts[0].type;
  type.dims[axis] = 0;
  for (const Tensor& part : parts) type.dims[axis] += part.dim(axis);
  return parts[0].program->op("concatenate", parts, type,
                              fmt::format("dimension = {} : i64", axis));
}

Tensor pad_to(const Tensor& x, size_t axis, size_t size) {
  if (x.dim(axis) == size) return x;
  TensorType padding = x.type;
  padding.dims[axis] = size - x.dim(axis);
  return concat({x, filled(*x.program, padding, 0)}, axis);
}

Tensor sum(const Tensor& x, size_t axis) { return reduce("add", 0, x, axis); }

Tensor largest(const Tensor& x, size_t axis) { return reduce("maximum", -INFINITY, x, axis); }

Tensor matmul(const Tensor& a, const Tensor& b) {
  const size_t last = a.rank() - 1;
  Dims dims = a.dims();
  dims[last] = b.dim(last - 1);
  const Dims batch = counting(0, last - 1);
  // Without the precision, a GPU would round float32 operands to 10 bits.
  return a.program->op(
      "dot_general", {a, b}, {Element::kF32, dims},
      fmt::format("dot_dimension_numbers = #stablehlo.dot<lhs_batching_dimensions = [{0}], "
                  "rhs_batching_dimensions = [{0}], lhs_contracting_dimensions = [{1}], "
                  "rhs_contracting_dimensions = [{1}]>, precision_config = "
                  "[#stablehlo<precision HIGHEST>, #stablehlo<precision HIGHEST>]",
                  fmt::join(batch, ", "), last));
}

Tensor take(const Tensor& table, const Tensor& indices) {
  Dims dims = indices.dims();
  dims.insert(dims.end(), table.dims().begin() + 1, table.dims().end());
  return table.program->op(
      "gather", {table, indices}, {table.element(), dims},
      fmt::format(
          "dimension_numbers = #stablehlo.gather<offset_dims = [{}], collapsed_slice_dims = "
          "[0], start_index_map = [0], index_vector_dim = {}>, slice_sizes = {}",
          fmt::join(counting(indices.rank(), dims.size()), ", "), indices.rank(),
          array_of(one_row_of(table))));
}

Tensor put(const Tensor& table, const Tensor& indices, const Tensor& rows) {
  // XLA makes another op of a scatter of one row, and then copies the table for each of its
  // readers.
  if (indices.type.count() == 1) {
    return put(table, concat({indices, indices}, 0), concat({rows, rows}, 0));
  }
  const TensorType scalar{table.element(), {}};
  return table.program->op_with_regions(
      "scatter", {table, indices, rows}, {table.type},
      fmt::format("scatter_dimension_numbers = #stablehlo.scatter<update_window_dims = [{}], "
                  "inserted_window_dims = [0], scatter_dims_to_operand_dims = [0], "
                  "index_vector_dim = {}>",
                  fmt::join(counting(indices.rank(), rows.rank()), ", "), indices.rank()),
      {scalar, scalar}, {[](const Tensors& old_and_new) { return Tensors{old_and_new[1]}; }})[0];
}

Tensor row_at(const Tensor& table, const Tensor& index) {
  Tensors operands = corner_of_row(table, index);
  operands.insert(operands.begin(), table);
  const Dims dims = one_row_of(table);
  const Tensor row = table.program->op("dynamic_slice", operands, {table.element(), dims},
                                       "slice_sizes = " + array_of(dims));
  return reshape(row, {dims.begin() + 1, dims.end()});
}

Tensor with_row_at(const Tensor& table, const Tensor& index, const Tensor& row) {
  Tensors operands = corner_of_row(table, index);
  operands.insert(operands.begin(), {table, reshape(row, one_row_of(table))});
  return table.program->op("dynamic_update_slice", operands, table.type);
}

Tensors repeat(size_t times, const Tensors& carried,
               const std::function<Tensors(const Tensor& index, const Tensors& carried)>& step) {
  Program& program = *carried[0].program;
  Tensors all = carried;
  all.push_back(program.scalar(Element::kI32, 0));
  if (times == 1) return step(all.back(), carried);
  std::vector<TensorType> types;
  for (const Tensor& tensor : all) types.push_back(tensor.type);
  const auto goes_on = [&](const Tensors& now) {
    return Tensors{compare(now.back(), "LT", static_cast<double>(times))};
  };
  const auto advance = [&](const Tensors& now) {
    Tensors next = step(now.back(), {now.begin(), now.end() - 1});
    next.push_back(now.back() + 1);
    return next;
  };
  all = program.op_with_regions("while", all, types, {}, types, {goes_on, advance});
  all.pop_back();
  return all;
}

Tensor all_gather(const Tensor& x, size_t replicas) {
  TensorType type = x.type;
  type.dims[0] *= replicas;
  return x.program->op(
      "all_gather", {x}, type,
      fmt::format("all_gather_dim = 0 : i64, replica_groups = dense<[[{}]]> : tensor<1x{}xi64>",
                  fmt::join(counting(0, replicas), ", "), replicas));
}

}  // namespace isoline::backends::pjrt
