#pragma once

#include <map>
#include <span>
#include <string>

#include "backends/pjrt/tensor_type.h"

namespace isoline::backends::pjrt {

class Program;

// A value of a program that is being written.
struct Tensor {
  Program* program = nullptr;
  std::string name;
  TensorType type;

  const Dims& dims() const { return type.dims; }
  size_t dim(size_t axis) const { return type.dims[axis]; }
  size_t rank() const { return type.dims.size(); }
  Element element() const { return type.element; }
};
using Tensors = std::vector<Tensor>;

// Writes one function of StableHLO, as text. Nothing is named after the model, so layers that are
// alike come out as the same text.
class Program {
 public:
  using Body = std::function<Tensors(const Tensors& arguments)>;

  Program() = default;
  Program(const Program&) = delete;
  Program& operator=(const Program&) = delete;
  ~Program() = default;

  Tensor argument(TensorType type);
  Tensor scalar(Element element, double value);

  // `attributes` are as they go between the braces.
  Tensor op(std::string_view name, const Tensors& operands, TensorType result,
            const std::string& attributes = {});
  // Each region takes arguments of these types.
  Tensors op_with_regions(std::string_view name, const Tensors& operands,
                          const std::vector<TensorType>& results, const std::string& attributes,
                          const std::vector<TensorType>& arguments,
                          const std::vector<Body>& regions);

  // The result takes over the argument's memory, which the caller gives up.
  void donate(const Tensor& argument, size_t result) { donations_[argument.name] = result; }
  std::string finish(const Tensors& results, size_t replicas = 1) const;

 private:
  Tensor fresh(TensorType type);

  Tensors arguments_;
  std::map<std::string, size_t> donations_;
  std::string body_;
  size_t values_ = 0;
};

}  // namespace isoline::backends::pjrt
