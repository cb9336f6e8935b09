#include "gguf/header.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "base/error.h"
#include "base/json.h"
#include "base/strings.h"
#include "checkpoint/gguf_files.h"
#include "gguf/tensor_types.h"

namespace isoline::gguf {
namespace {

namespace fs = std::filesystem;
using checkpoint::HeaderSource;
using checkpoint::StoredTensor;

constexpr size_t kMaxElements = size_t{1} << 40U;

enum class ValueType : uint32_t {  // NOLINT(performance-enum-size): it has this size in the file.
  kU8,
  kI8,
  kU16,
  kI16,
  kU32,
  kI32,
  kF32,
  kBool,
  kString,
  kArray,
  kU64,
  kI64,
  kF64
};

// Reads a header from start to end, which may be on the hub, in a few large pieces.
class Cursor {
 public:
  explicit Cursor(const HeaderSource& source) : source_(source) {}

  size_t position() const { return position_; }

  std::string_view bytes(size_t count) {
    constexpr size_t kPieceBytes = size_t{4} << 20U;
    if (count > source_.size - position_) reject("it ends within its header, so it is cut short");
    if (count > kMaxHeaderBytes - position_)
      reject("its header is over the limit of {} bytes", kMaxHeaderBytes);
    if (const size_t end = position_ + count; end > read_.size()) {
      const size_t wanted = std::min(std::max(end, read_.size() + kPieceBytes), source_.size);
      read_ += source_.read(read_.size(), wanted - read_.size());
    }
    return std::string_view(read_).substr(std::exchange(position_, position_ + count), count);
  }

  template <typename T>
  T number() {
    T value;
    bytes(sizeof value).copy(reinterpret_cast<char*>(&value), sizeof value);
    return value;
  }

  size_t count(size_t limit, std::string_view what) {
    const auto value = number<uint64_t>();
    if (value > limit) reject("it claims {} {}; the limit is {}", value, what, limit);
    return value;
  }

  std::string text() { return std::string(bytes(number<uint64_t>())); }

 private:
  const HeaderSource& source_;
  std::string read_;
  size_t position_ = 0;
};

Json read_scalar(Cursor& cursor, ValueType type, const std::string& key) {
  const auto whole = [](int64_t value) {
    return value < 0 ? Json(value) : Json(static_cast<uint64_t>(value));
  };
  switch (type) {
    case ValueType::kU8: return whole(cursor.number<uint8_t>());
    case ValueType::kI8: return whole(cursor.number<int8_t>());
    case ValueType::kU16: return whole(cursor.number<uint16_t>());
    case ValueType::kI16: return whole(cursor.number<int16_t>());
    case ValueType::kU32: return whole(cursor.number<uint32_t>());
    case ValueType::kI32: return whole(cursor.number<int32_t>());
    case ValueType::kU64: return cursor.number<uint64_t>();
    case ValueType::kI64: return whole(cursor.number<int64_t>());
    case ValueType::kF32: return cursor.number<float>();
    case ValueType::kF64: return cursor.number<double>();
    case ValueType::kBool: return cursor.number<uint8_t>() != 0;
    case ValueType::kString: return cursor.text();
    case ValueType::kArray: reject("'{}' is an array of arrays", key);
  }
  reject("'{}' has the unknown type {}", key, static_cast<uint32_t>(type));
}

Json read_metadata(Cursor& cursor, size_t keys) {
  Json metadata = Json::object();
  for (size_t values = 0; keys > 0; --keys) {
    const std::string key(cursor.bytes(cursor.count(1024, "bytes in a key")));
    if (metadata.contains(key)) reject("'{}' is given twice", key);
    const auto type = cursor.number<ValueType>();
    if (type != ValueType::kArray) {
      Json value = read_scalar(cursor, type, key);
      if (value.is_number_float() && !std::isfinite(value.get<double>()))
        reject("'{}' is not a finite number", key);
      // The shortest decimal is the number that the model's config had.
      if (type == ValueType::kF32)
        value = *parse_number<double>(fmt::format("{}", value.get<float>()));
      append_member(metadata, key, std::move(value));
      continue;
    }
    const auto element = cursor.number<ValueType>();
    const size_t count = cursor.count(kMaxValues - values, "more values in " + key);
    values += count;
    Json list = Json::array();
    while (list.size() < count) list.push_back(read_scalar(cursor, element, key));
    append_member(metadata, key, std::move(list));
  }
  return metadata;
}

// Its offset is from the start of the data.
StoredTensor read_tensor(Cursor& cursor) {
  StoredTensor tensor{std::string(cursor.bytes(cursor.count(256, "bytes in a tensor's name")))};
  const auto axes = cursor.number<uint32_t>();
  if (axes < 1 || axes > 4) reject("tensor {} has {} axes", tensor.name, axes);
  size_t elements = 1;
  while (tensor.shape.size() < axes) {
    const auto size = cursor.number<uint64_t>();
    if (size == 0 || size > kMaxElements / elements)
      reject("tensor {} has an axis of {}", tensor.name, size);
    elements *= size;
    tensor.shape.insert(tensor.shape.begin(), size);
  }
  const TensorType& type = tensor_type(cursor.number<uint32_t>(), tensor.name);
  if (tensor.shape.back() % type.block_columns != 0) {
    reject("tensor {} has rows of {}, which are no whole blocks of {}", tensor.name,
           tensor.shape.back(), type.name);
  }
  tensor.type = type.name;
  tensor.bytes = elements / type.block_columns * type.block_bytes;
  tensor.offset = cursor.number<uint64_t>();
  return tensor;
}

Header parse(const HeaderSource& source, const std::string& path) {
  Cursor cursor(source);
  const std::string_view magic = cursor.bytes(std::min<size_t>(source.size, 4));
  if (magic == "vers") reject("it is a Git LFS pointer, not the weights; run git lfs pull");
  if (magic != checkpoint::kGgufMagic) reject("it is not GGUF");
  if (const auto version = cursor.number<uint32_t>(); version != 2 && version != 3) {
    reject("it is {}, which is not supported",
           version >= 1U << 24U ? "big-endian" : fmt::format("of version {}", version));
  }
  const size_t count = cursor.count(kMaxTensors, "tensors");
  Header header{{read_metadata(cursor, cursor.count(kMaxKeys, "keys")), path}};
  std::vector<StoredTensor> tensors;
  while (tensors.size() < count) tensors.push_back(read_tensor(cursor));

  const auto alignment = header.metadata.get<size_t>("general.alignment", 32);
  if (!std::has_single_bit(alignment) || alignment > kMaxHeaderBytes)
    reject("its alignment is {}", alignment);
  const size_t start = round_up(cursor.position(), alignment);
  const size_t room = source.size - std::min(start, source.size);
  std::ranges::sort(tensors, {}, &StoredTensor::offset);
  for (size_t end = 0; StoredTensor & tensor : tensors) {
    if (tensor.offset > room || tensor.bytes > room - tensor.offset)
      reject("tensor {} reaches past its end, so it is cut short or damaged", tensor.name);
    if (tensor.offset != round_up(end, alignment))
      reject("tensor {} does not start where the one before it ends", tensor.name);
    end = tensor.offset + tensor.bytes;
    tensor.offset += start;
    tensor.path = path;
    if (!header.tensors.emplace(tensor.name, tensor).second)
      reject("tensor {} is stored twice", tensor.name);
  }
  return header;
}

Header read_part(const checkpoint::Folder& folder, const fs::path& path,
                 checkpoint::Contents contents) {
  const auto remote = folder.remote_files.find(path);
  const auto file = remote == folder.remote_files.end() ? std::make_shared<File>(path) : nullptr;
  const auto read = [&](size_t offset, size_t count) {
    std::string bytes(count, '\0');
    file->read(offset, std::as_writable_bytes(std::span(bytes)));
    return bytes;
  };
  try {
    Header header = parse(file ? HeaderSource{file->size(), read} : remote->second, path);
    if (contents == checkpoint::Contents::kWeights) {
      for (auto& [name, tensor] : header.tensors) tensor.file = file;
    }
    return header;
  } catch (const InputError& error) {
    fail("{}: {}", path.string(), error.what());
  }
}

}  // namespace

Header read_header(const checkpoint::Folder& folder, const fs::path& path,
                   checkpoint::Contents contents) {
  const std::vector<std::string> parts = checkpoint::gguf_parts(path);
  Header header = read_part(folder, parts.front(), contents);
  const auto count = std::max<size_t>(header.metadata.get<size_t>("split.count", 1), 1);
  if (count != parts.size()) {
    fail("{} is one of {} parts, so its name must end as in -00001-of-{:05}.gguf", parts.front(),
         count, count);
  }
  for (size_t i = 0; i < count; ++i) {
    Header part = i == 0 ? Header{header.metadata} : read_part(folder, parts[i], contents);
    if (part.metadata.get<size_t>("split.no", 0) != i)
      fail("{} is not the part that its name says", parts[i]);
    header.tensors.merge(part.tensors);
    if (!part.tensors.empty()) part.tensors.begin()->second.reject("is in an earlier part too");
  }
  if (header.metadata.get("split.tensors.count", header.tensors.size()) != header.tensors.size())
    header.metadata.reject("split.tensors.count", "disagrees with the parts");
  return header;
}

}  // namespace isoline::gguf
