#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/dtype.h"
#include "base/file.h"

namespace isoline::checkpoint {

using Shape = std::vector<size_t>;

// Such as "[1024, 3072]".
std::string to_string(const Shape& shape);

// Where a tensor's row-major bytes lie.
struct StoredTensor {
  std::string name;
  std::string path;
  std::shared_ptr<const File> file;  // Null if only the header may be read.
  size_t offset = 0;
  size_t bytes = 0;
  std::string type;  // As the header spells it: "BF16", "I64".
  Shape shape;
  size_t column_stride = 0;  // In elements, for a matrix that is stored column by column.
  size_t row_step = 1;       // Its rows are every so many of those that are stored.

  // None for a type that is not one of the three plain float formats.
  std::optional<DType> float_type() const;

  std::vector<std::byte> read() const;
  // Of I32 or I64. None without a file.
  std::vector<int64_t> read_integers() const;

  // Throws "PATH: tensor NAME PROBLEM".
  [[noreturn]] void reject(std::string_view problem) const;
  void expect_type(std::initializer_list<std::string_view> types) const;
  DType expect_floats() const;  // One of those three.
  // The first shape is the one to report.
  void expect_shape(const std::vector<Shape>& shapes) const;
};

using StoredTensors = std::map<std::string, StoredTensor, std::less<>>;

// A file whose header can be read, wherever it is.
struct HeaderSource {
  size_t size;
  std::function<std::string(size_t offset, size_t count)> read;
};

// Reads and checks the header: the tensors must tile the rest of the file exactly.
StoredTensors read_safetensors(const std::filesystem::path& path);
// Reads only the header, for tensors whose bytes are not needed.
StoredTensors read_tensors(const std::string& path, const HeaderSource& file);

}  // namespace isoline::checkpoint
