#pragma once

#include <optional>
#include <string_view>

#include "checkpoint/quantization.h"

namespace isoline::gguf {

// Where one row's parts go, in the form of checkpoint/quantization.h.
struct RowParts {
  uint8_t* codes;
  float* scales;
  float* offsets;
  uint8_t* sub_scales;
  uint8_t* sub_offsets;
};

// One of ggml's ways to store a row: as consecutive blocks of one size.
struct TensorType {
  std::string_view name;
  size_t block_columns;
  size_t block_bytes;
  DType dtype = DType::kF32;  // Of a type that is not quantized.
  std::optional<checkpoint::Quantization> format;
  void (*split_row)(const uint8_t* stored, size_t blocks, RowParts out) = nullptr;
};

// By its number in the file. Throws an InputError that names a type that is not read.
const TensorType& tensor_type(uint32_t number, std::string_view tensor);
const TensorType& tensor_type(std::string_view name);

}  // namespace isoline::gguf
