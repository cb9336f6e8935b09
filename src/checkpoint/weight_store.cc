#include "checkpoint/weight_store.h"

#include "base/error.h"

namespace isoline::checkpoint {

WeightStore WeightStore::open(const Folder& folder, Contents contents) {
  WeightStore store;
  store.source_ = folder.path.string();
  store.contents_ = contents;
  store.unclaimed_ = read_checkpoint_tensors(folder);
  return store;
}

WeightStore WeightStore::dummy(DType dtype) {
  WeightStore store;
  store.dummy_type_ = dtype;
  return store;
}

Weight WeightStore::take(const std::string& name, const Shape& shape) {
  const size_t rows = shape.size() == 2 ? shape.front() : 1;
  if (dummy_type_) return random_weight(name, *dummy_type_, rows, shape.back());

  auto entry = unclaimed_.extract(name);
  if (!entry) fail("{} has no tensor {}, which its config.json calls for", source_, name);
  const StoredTensor& tensor = entry.mapped();
  const std::string& path = tensor.path;
  const std::optional<DType> dtype = tensor.float_type();
  if (!dtype) {
    fail("{}: tensor {} is stored as {}; only BF16, F16 and F32 are supported", path, name,
         tensor.type);
  }
  if (tensor.shape != shape) {
    fail("{}: tensor {} has shape {}, but config.json calls for {}", path, name,
         to_string(tensor.shape), to_string(shape));
  }
  if (contents_ == Contents::kHeaders) return {name, *dtype, rows, shape.back(), nullptr};
  return {
      name, *dtype, rows, shape.back(),
      [file = tensor.file, offset = tensor.offset, element = size_of(*dtype)](
          size_t first, std::span<std::byte> out) { file->read(offset + first * element, out); }};
}

void WeightStore::set_aside(std::string_view suffix, std::string_view reason) {
  std::erase_if(unclaimed_, [&](const auto& entry) {
    return entry.first.ends_with(suffix) && set_aside_.emplace(entry.first, reason).second;
  });
}

bool WeightStore::set_aside_if_copy(const Weight& weight, const Weight& original) {
  const bool assumed = contents_ == Contents::kHeaders;
  if (!assumed && !same_values(weight, original)) return false;
  set_aside_[weight.name()] =
      fmt::format("{} copy of {}", assumed ? "presumably a" : "a", original.name());
  return true;
}

void WeightStore::check_all_claimed() const {
  if (unclaimed_.empty()) return;
  const auto& [name, tensor] = *unclaimed_.begin();
  fail("{}: unexpected tensor {}{}: the model that config.json describes has no use for it",
       tensor.path, name,
       unclaimed_.size() > 1 ? fmt::format(" (and {} more)", unclaimed_.size() - 1) : "");
}

}  // namespace isoline::checkpoint
