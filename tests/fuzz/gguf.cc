// A GGUF file, from its header to its tokenizer and the weights that a family takes.

#include <cstring>

#include "base/json.h"
#include "fuzz/driver/input.h"
#include "gguf/checkpoint.h"
#include "gguf/tensor_types.h"
#include "models/model.h"
#include "text/tokenizer.h"

namespace isoline::fuzz {
namespace {

template <typename T>
std::string bytes_of(T value) {
  std::string bytes(sizeof value, '\0');
  std::memcpy(bytes.data(), &value, sizeof value);
  return bytes;
}

// Its type, and its bytes.
std::pair<uint32_t, std::string> encode(const Json& value) {
  if (value.is_boolean()) return {7, bytes_of(value.get<bool>())};
  if (value.is_string()) return {8, with_length(value.get<std::string>())};
  if (value.is_number_float()) return {12, bytes_of(value.get<double>())};
  if (value.is_number()) return {11, bytes_of(value.get<int64_t>())};
  if (!value.is_array() || value.empty()) reject("no such value");
  std::string bytes = bytes_of(encode(value[0]).first) + bytes_of(uint64_t{value.size()});
  for (const Json& element : value) bytes += encode(element).second;
  return {9, bytes};
}

// Counts and offsets would never survive a mutation. A tensor is [type, columns, rows...].
std::string gguf_of(const JsonFields& metadata, const JsonFields& tensors) {
  std::string file = "GGUF" + bytes_of(uint32_t{3}) + bytes_of(uint64_t{tensors.json().size()}) +
                     bytes_of(uint64_t{metadata.json().size()});
  for (const auto& [key, value] : metadata.json().items()) {
    const auto [type, bytes] = encode(value);
    file += with_length(key) += bytes_of(type) += bytes;
  }
  size_t offset = 0;
  for (const std::string& name : tensors.keys()) {
    const std::vector<size_t> numbers = tensors.list<size_t>(name);
    if (numbers.size() < 2 || numbers.size() > 4) reject("no such tensor");
    const gguf::TensorType& type = gguf::tensor_type(static_cast<uint32_t>(numbers[0]), name);
    file += with_length(name) + bytes_of(static_cast<uint32_t>(numbers.size() - 1));
    size_t elements = 1;
    for (const size_t size : std::span(numbers).subspan(1)) {
      file += bytes_of(uint64_t{size % 513});
      elements *= size % 513;
    }
    file += bytes_of(static_cast<uint32_t>(numbers[0])) + bytes_of(uint64_t{offset});
    offset += round_up(elements / type.block_columns * type.block_bytes, 32);
    if (offset > size_t{1} << 20U) reject("too large to be quick");
  }
  file.resize(round_up(file.size(), 32) + offset, '\x35');
  return file;
}

}  // namespace

void run(const Input& input) {
  const test::TemporaryFolder folder;
  folder.write("model.gguf", input.has("file")
                                 ? input["file"]
                                 : gguf_of(input.fields("metadata"), input.fields("tensors")));
  const auto stored = gguf::open({.path = folder.path(), .gguf = folder.path() / "model.gguf"},
                                 checkpoint::Contents::kWeights);
  if (text::Tokenizer::is_among(stored->files()))
    text::Tokenizer(stored->files()).encode("a b<s>", true);
  const JsonFields config = stored->files().read_json("config.json");
  checkpoint::WeightStore weights = stored->weights(config, {});
  models::build(config, weights);
  for (const auto& [name, weight] : weights.taken().weights)
    check(weight.read_all().size() == weight.rows() * weight.columns(), "a weight has its size");
}

}  // namespace isoline::fuzz
