#include "backends/pjrt/lowering/program.h"

#include <fmt/format.h>

#include <array>
#include <bit>

namespace isoline::backends::pjrt {
namespace {

std::string spell(const TensorType& type) {
  constexpr std::array kNames{"i1", "ui8", "ui16", "ui32", "i32", "f16", "bf16", "f32"};
  return fmt::format("tensor<{}{}{}>", fmt::join(type.dims, "x"), type.dims.empty() ? "" : "x",
                     kNames[static_cast<size_t>(type.element)]);
}

template <typename Spell>
std::string listed(const Tensors& tensors, const Spell& spell_one) {
  std::string text;
  for (const Tensor& tensor : tensors) text += (text.empty() ? "" : ", ") + spell_one(tensor);
  return text;
}

std::string names_of(const Tensors& tensors) {
  return listed(tensors, [](const Tensor& tensor) { return tensor.name; });
}

std::string types_of(const Tensors& tensors) {
  return listed(tensors, [](const Tensor& tensor) { return spell(tensor.type); });
}

std::string declared(const Tensor& tensor) { return tensor.name + ": " + spell(tensor.type); }

}  // namespace

Tensor Program::fresh(TensorType type) {
  return {this, fmt::format("%v{}", values_++), std::move(type)};
}

Tensor Program::argument(TensorType type) {
  return arguments_.emplace_back(fresh(std::move(type)));
}

Tensor Program::scalar(Element element, double value) {
  const TensorType type{element, {}};
  const std::string literal =
      is_float(element)
          ? fmt::format("0x{:08X}", std::bit_cast<uint32_t>(static_cast<float>(value)))
          : std::to_string(static_cast<int64_t>(value));
  return op("constant", {}, type, fmt::format("value = dense<{}> : {}", literal, spell(type)));
}

Tensor Program::op(std::string_view name, const Tensors& operands, TensorType result,
                   const std::string& attributes) {
  return op_with_regions(name, operands, {std::move(result)}, attributes, {}, {})[0];
}

Tensors Program::op_with_regions(std::string_view name, const Tensors& operands,
                                 const std::vector<TensorType>& results,
                                 const std::string& attributes,
                                 const std::vector<TensorType>& arguments,
                                 const std::vector<Body>& regions) {
  const auto fresh_all = [this](const std::vector<TensorType>& types) {
    Tensors tensors;
    for (const TensorType& type : types) tensors.push_back(fresh(type));
    return tensors;
  };
  Tensors made = fresh_all(results);
  body_ += fmt::format("  {} = \"stablehlo.{}\"({})", names_of(made), name, names_of(operands));
  for (const Body& region : regions) {
    const Tensors own = fresh_all(arguments);
    body_ += fmt::format("{}{{\n  ^bb0({}):\n", &region == regions.data() ? " (" : ", ",
                         listed(own, declared));
    const Tensors returned = region(own);
    body_ += fmt::format("  \"stablehlo.return\"({}) : ({}) -> ()\n  }}{}", names_of(returned),
                         types_of(returned), &region == &regions.back() ? ")" : "");
  }
  if (!attributes.empty()) body_ += fmt::format(" {{{}}}", attributes);
  body_ += fmt::format(" : ({}) -> ({})\n", types_of(operands), types_of(made));
  return made;
}

std::string Program::finish(const Tensors& results, size_t replicas) const {
  const std::string arguments = listed(arguments_, [&](const Tensor& argument) {
    const auto donation = donations_.find(argument.name);
    if (donation == donations_.end()) return declared(argument);
    return fmt::format("{} {{tf.aliasing_output = {} : i32}}", declared(argument),
                       donation->second);
  });
  return fmt::format(
      "module @isoline attributes {{mhlo.num_replicas = {0} : i32}} {{\n"
      "func.func @main({1}) -> ({2}) {{\n{3}  return {4} : {2}\n}}\n}}\n",
      replicas, arguments, types_of(results), body_, names_of(results));
}

}  // namespace isoline::backends::pjrt
