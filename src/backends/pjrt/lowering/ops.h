#pragma once

#include "backends/pjrt/lowering/program.h"
#include "base/range.h"

// StableHLO's ops, with their result types worked out. An elementwise op stretches axes of size 1,
// and adds missing ones in front, as NumPy does.
namespace isoline::backends::pjrt {

// A tensor, or a number that takes the type of the other operand.
struct Operand {
  Operand(Tensor value) : tensor(std::move(value)) {}  // NOLINT(google-explicit-constructor)
  Operand(double value) : number(value) {}             // NOLINT(google-explicit-constructor)

  Tensor tensor;
  double number = 0;
};

Tensor unary(std::string_view op, const Tensor& x);
Tensor binary(std::string_view op, const Operand& a, const Operand& b);
// `direction` is EQ, NE, LT, LE, GT or GE.
Tensor compare(const Operand& a, std::string_view direction, const Operand& b);
Tensor select(const Tensor& condition, const Operand& a, const Operand& b);

inline Tensor operator+(const Operand& a, const Operand& b) { return binary("add", a, b); }
inline Tensor operator-(const Operand& a, const Operand& b) { return binary("subtract", a, b); }
inline Tensor operator*(const Operand& a, const Operand& b) { return binary("multiply", a, b); }
inline Tensor operator/(const Operand& a, const Operand& b) { return binary("divide", a, b); }
inline Tensor operator&(const Operand& a, const Operand& b) { return binary("and", a, b); }
inline Tensor operator|(const Operand& a, const Operand& b) { return binary("or", a, b); }
inline Tensor operator<<(const Tensor& x, double bits) { return binary("shift_left", x, bits); }
inline Tensor operator>>(const Tensor& x, double bits) {
  return binary("shift_right_logical", x, bits);
}

Tensor convert(const Tensor& x, Element element);
Tensor bitcast(const Tensor& x, Element element);
Tensor iota(Program& program, Dims dims, size_t axis);
Tensor filled(Program& program, const TensorType& type, double value);

Tensor reshape(const Tensor& x, Dims dims);
Tensor stretch(const Tensor& x, const Dims& dims);
Tensor transpose(const Tensor& x, const Dims& order);
Tensor slice(const Tensor& x, size_t axis, Range range);
Tensor concat(const Tensors& parts, size_t axis);
// With zeros, at the end of that axis.
Tensor pad_to(const Tensor& x, size_t axis, size_t size);

// A reduction keeps the axis, with a size of 1.
Tensor sum(const Tensor& x, size_t axis);
Tensor largest(const Tensor& x, size_t axis);

// Sums over the last axis of each, in float32: [batch..., m, k] and [batch..., n, k] give
// [batch..., m, n].
Tensor matmul(const Tensor& a, const Tensor& b);

// Rows of `table`, in the shape of `indices`. Those must be in range, which not every device
// checks.
Tensor take(const Tensor& table, const Tensor& indices);
// `table` with these rows replaced.
Tensor put(const Tensor& table, const Tensor& indices, const Tensor& rows);
// Read or write one row, at a scalar index.
Tensor row_at(const Tensor& table, const Tensor& index);
Tensor with_row_at(const Tensor& table, const Tensor& index, const Tensor& row);

// Runs `step` a fixed number of times. It gets the count so far, and what is carried.
Tensors repeat(size_t times, const Tensors& carried,
               const std::function<Tensors(const Tensor& index, const Tensors& carried)>& step);

// Every replica's `x`, one after another along the first axis.
Tensor all_gather(const Tensor& x, size_t replicas);

}  // namespace isoline::backends::pjrt
