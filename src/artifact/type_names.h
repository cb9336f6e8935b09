#pragma once

#include <array>

#include "base/dtype.h"
#include "base/json_fields.h"

namespace isoline::artifact {

// The format's own spellings, which must outlive any change to the flags' or to the enum's order.
template <typename T>
using Spelling = std::pair<T, std::string_view>;

inline constexpr std::array<Spelling<DType>, 3> kFloatTypes{
    {{DType::kF32, "float32"}, {DType::kF16, "float16"}, {DType::kBf16, "bfloat16"}}};

template <typename T, size_t N>
std::string_view spell(T value, const std::array<Spelling<T>, N>& spellings) {
  for (const auto& [each, name] : spellings) {
    if (each == value) return name;
  }
  return {};
}

template <typename T, size_t N>
T read_spelled(const JsonFields& fields, std::string_view key,
               const std::array<Spelling<T>, N>& spellings) {
  const auto given = fields.require<std::string>(key);
  for (const auto& [value, name] : spellings) {
    if (name == given) return value;
  }
  fields.reject(key, "is '" + given + "', which is not known");
}

}  // namespace isoline::artifact
