#include "checkpoint/safetensors.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstring>

#include "base/error.h"
#include "base/json.h"

namespace isoline::checkpoint {
namespace {

namespace fs = std::filesystem;

constexpr size_t kMaxHeaderBytes = 100'000'000;  // The format's own limit.
constexpr size_t kLengthBytes = sizeof(uint64_t);

std::optional<size_t> element_size(std::string_view type) {
  if (type == "BOOL" || type == "U8" || type == "I8" || type.starts_with("F8_")) return 1;
  if (type == "BF16" || type == "F16" || type == "I16" || type == "U16") return 2;
  if (type == "F32" || type == "I32" || type == "U32") return 4;
  if (type == "F64" || type == "I64" || type == "U64") return 8;
  return std::nullopt;
}

std::string read_header(const std::string& name, const HeaderSource& source) {
  const size_t size = source.size;
  if (size < kLengthBytes) fail("{} is truncated: it has only {} bytes", name, size);

  const std::string text = source.read(0, kLengthBytes);
  if (text == "version ") fail("{} is a Git LFS pointer, not the weights; run git lfs pull", name);
  if (text.starts_with("GGUF"))
    fail("{} is GGUF, whatever its name; name that file as the model", name);
  uint64_t length = 0;
  std::memcpy(&length, text.data(), kLengthBytes);
  if (length > kMaxHeaderBytes) {
    fail("{} is not a safetensors file: its header claims {} bytes, and the limit is {}", name,
         length, kMaxHeaderBytes);
  }
  if (length > size - kLengthBytes) {
    fail("{} is truncated: it has {} bytes, and its header alone needs {}", name, size,
         kLengthBytes + length);
  }
  return source.read(kLengthBytes, length);
}

// The offset is left relative to the data area.
StoredTensor parse_entry(const JsonFields& entry) {
  StoredTensor tensor{.type = entry.require<std::string>("dtype"),
                      .shape = entry.list<size_t>("shape")};
  const std::optional<size_t> element = element_size(tensor.type);
  if (!element) entry.reject("dtype", fmt::format("is {}, which is not supported", tensor.type));
  tensor.bytes = *element;
  for (const size_t extent : tensor.shape) {
    if (__builtin_mul_overflow(tensor.bytes, extent, &tensor.bytes)) {
      entry.reject("shape", "is impossibly large");
    }
  }
  const auto range = entry.list<size_t>("data_offsets");
  if (range.size() != 2 || range[1] < range[0] || range[1] - range[0] != tensor.bytes) {
    entry.reject("data_offsets", fmt::format("is {}, but {} {} takes {} bytes", to_string(range),
                                             tensor.type, to_string(tensor.shape), tensor.bytes));
  }
  tensor.offset = range[0];
  return tensor;
}

void check_tiling(const StoredTensors& tensors, const std::string& path, size_t data_bytes) {
  std::vector<const StoredTensors::value_type*> order;
  for (const auto& entry : tensors) order.push_back(&entry);
  std::ranges::sort(order, {}, [](const auto* entry) {
    return std::pair(entry->second.offset, entry->second.bytes);
  });
  size_t end = 0;
  for (const auto* entry : order) {
    const auto& [name, tensor] = *entry;
    if (tensor.offset != end) {
      fail("{}: tensor {} starts at byte {} of the data, but the one before it ends at {}", path,
           name, tensor.offset, end);
    }
    end += tensor.bytes;
    if (end > data_bytes) {
      fail("{} is truncated: tensor {} ends at byte {} of the data, and there are only {}", path,
           name, end, data_bytes);
    }
  }
  if (end != data_bytes) fail("{} has {} bytes after its last tensor", path, data_bytes - end);
}

}  // namespace

std::string to_string(const Shape& shape) { return fmt::format("[{}]", fmt::join(shape, ", ")); }

std::optional<DType> StoredTensor::float_type() const {
  if (type == "BF16") return DType::kBf16;
  if (type == "F16") return DType::kF16;
  if (type == "F32") return DType::kF32;
  return std::nullopt;
}

std::vector<std::byte> StoredTensor::read() const {
  std::vector<std::byte> contents(bytes);
  file->read(offset, contents);
  return contents;
}

std::vector<int64_t> StoredTensor::read_integers() const {
  expect_type({"I32", "I64"});
  const auto read_as = [&]<typename T>(std::vector<T> values) {
    values.resize(file ? bytes / sizeof(T) : 0);
    if (file) file->read(offset, std::as_writable_bytes(std::span(values)));
    return std::vector<int64_t>(values.begin(), values.end());
  };
  return type == "I32" ? read_as(std::vector<int32_t>()) : read_as(std::vector<int64_t>());
}

void StoredTensor::reject(std::string_view problem) const {
  fail("{}: tensor {} {}", path, name, problem);
}

void StoredTensor::expect_type(std::initializer_list<std::string_view> types) const {
  if (std::ranges::count(types, type) > 0) return;
  reject(fmt::format("is stored as {}, but must be {}", type, fmt::join(types, " or ")));
}

DType StoredTensor::expect_floats() const {
  expect_type({"BF16", "F16", "F32"});
  return *float_type();
}

void StoredTensor::expect_shape(const std::vector<Shape>& shapes) const {
  if (std::ranges::count(shapes, shape) > 0) return;
  reject(fmt::format("has shape {}, but config.json calls for {}", to_string(shape),
                     to_string(shapes.front())));
}

StoredTensors read_tensors(const std::string& path, const HeaderSource& file) {
  const std::string text = read_header(path, file);
  const std::string source = fmt::format("the header of {}", path);
  const JsonFields header(parse_json(text, source, {.allow_repeated_keys = false}), source);

  StoredTensors tensors;
  for (const auto& [name, entry] : header.json().items()) {
    if (name != "__metadata__") {
      tensors[name] = parse_entry(header.convert<JsonFields>(entry, name));
    }
  }
  const size_t data_start = kLengthBytes + text.size();
  check_tiling(tensors, path, file.size - data_start);
  for (auto& [name, tensor] : tensors) {
    tensor.name = name;
    tensor.path = path;
    tensor.offset += data_start;
  }
  return tensors;
}

StoredTensors read_safetensors(const fs::path& path) {
  const auto file = std::make_shared<const File>(path);
  StoredTensors tensors =
      read_tensors(path, {file->size(), [&](size_t offset, size_t count) {
                            std::string bytes(count, '\0');
                            file->read(offset, std::as_writable_bytes(std::span(bytes)));
                            return bytes;
                          }});
  for (auto& [name, tensor] : tensors) tensor.file = file;
  return tensors;
}

}  // namespace isoline::checkpoint
