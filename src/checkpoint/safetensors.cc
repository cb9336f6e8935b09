#include "checkpoint/safetensors.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstring>
#include <set>

#include "base/error.h"
#include "base/json.h"
#include "checkpoint/file_names.h"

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
  if (text.starts_with("GGUF")) refuse_gguf(name);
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

[[noreturn]] void explain_missing_weights(const fs::path& folder) {
  for (const fs::directory_entry& entry : fs::directory_iterator(folder)) {
    const fs::path extension = entry.path().extension();
    if (extension == ".safetensors") {
      fail("{} has no {} to go with {}", folder.string(), kWeightIndexFile,
           entry.path().filename().string());
    }
  }
  fail("{} has neither {} nor {}; weights in other formats (.bin, .pth) are not read",
       folder.string(), kSingleWeightFile, kWeightIndexFile);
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

void StoredTensor::expect_shape(const std::vector<Shape>& shapes) const {
  if (std::ranges::count(shapes, shape) > 0) return;
  reject(fmt::format("has shape {}, but config.json calls for {}", to_string(shape),
                     to_string(shapes.front())));
}

void refuse_gguf(const std::string& place) {
  fail(
      "{} is GGUF, llama.cpp's format, which is not read. Use the model's safetensors checkpoint "
      "with --quantization int8 for Q8_0 or int4 for Q4_0, or an FP8, GPTQ or AWQ checkpoint",
      place);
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

std::vector<std::string> shards_listed_in(const fs::path& index) {
  const auto weight_map = JsonFields::read(index).require<JsonFields>("weight_map");
  std::set<std::string> shards;
  for (const auto& [name, value] : weight_map.json().items()) {
    const auto shard = weight_map.convert<std::string>(value, name);
    const fs::path normal = fs::path(shard).lexically_normal();
    if (normal.empty() || normal.is_absolute() || *normal.begin() == "..") {
      weight_map.reject(name, fmt::format("points outside the checkpoint, to '{}'", shard));
    }
    shards.insert(shard);
  }
  return {shards.begin(), shards.end()};
}

bool single_file_replaces(const std::vector<std::string>& shards) {
  return std::ranges::count(shards, kSingleWeightFile) == 0;
}

StoredTensors read_checkpoint_tensors(const Folder& checkpoint) {
  const auto& [folder, remote] = checkpoint;
  const auto read = [&checkpoint](const fs::path& path) {
    const auto found = checkpoint.remote_files.find(path);
    return found != checkpoint.remote_files.end() ? read_tensors(path, found->second)
                                                  : read_safetensors(path);
  };
  const fs::path index = folder / kWeightIndexFile;
  const fs::path single = folder / kSingleWeightFile;
  const bool has_single = remote.contains(single) || fs::exists(fs::symlink_status(single));
  if (!fs::exists(index)) {
    if (!has_single && has_neuron_artifacts(folder)) {
      fail(
          "{} holds Neuron's own compiled artifacts, which have no weights that isoline can read; "
          "name the checkpoint that they were compiled from",
          folder.string());
    }
    if (!has_single && fs::exists(folder / kLayoutsFile)) {
      fail("{} is damaged: it is missing", (folder / kManifestFile).string());
    }
    if (!has_single) explain_missing_weights(folder);
    return read(single);
  }
  const std::vector<std::string> shards = shards_listed_in(index);
  if (has_single && single_file_replaces(shards)) return read(single);

  StoredTensors tensors;
  for (const std::string& shard : shards) {
    StoredTensors part = read(folder / shard);
    tensors.merge(part);
    if (!part.empty()) {
      const std::string& name = part.begin()->first;
      fail("tensor {} is in both {} and {}", name, tensors[name].path, shard);
    }
  }
  const auto weight_map = JsonFields::read(index).require<JsonFields>("weight_map");
  for (const auto& [name, shard] : weight_map.json().items()) {
    if (!tensors.contains(name)) {
      fail("{} places tensor {} in {}, which does not hold it", index.string(), name,
           shard.get<std::string>());
    }
  }
  return tensors;
}

}  // namespace isoline::checkpoint
