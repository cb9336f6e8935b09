#include "checkpoint/weight_store.h"

#include "base/error.h"
#include "checkpoint/dialects/scales.h"
#include "checkpoint/dialects/stored_matrix.h"
#include "checkpoint/dummy.h"

namespace isoline::checkpoint {
namespace {

// A model that was saved without its head lacks the prefix too.
StoredTensors under_model(StoredTensors tensors) {
  StoredTensors renamed;
  for (auto& [name, tensor] : tensors) {
    renamed.emplace(name.starts_with("lm_head.") ? name : "model." + name, std::move(tensor));
  }
  return renamed;
}

}  // namespace

WeightStore WeightStore::open(const Folder& folder, Dialect dialect, Contents contents) {
  StoredTensors tensors = read_checkpoint_tensors(folder);
  if (contents == Contents::kHeaders) {
    for (auto& [name, tensor] : tensors) tensor.file = nullptr;
  }
  if (tensors.contains("embed_tokens.weight")) tensors = under_model(std::move(tensors));
  WeightStore store;
  store.ledger_ = {folder.path.string(), std::move(tensors)};
  store.dialect_ = std::move(dialect);
  store.contents_ = contents;
  return store;
}

WeightStore WeightStore::dummy(DType dtype, Dialect dialect) {
  WeightStore store;
  store.dialect_ = std::move(dialect);
  store.dummy_type_ = dtype;
  return store;
}

bool WeightStore::has_matrix(const std::string& module) const {
  return find_codes(ledger_, module) != nullptr;
}

Weight WeightStore::take_matrix(const Module& module) {
  const std::string name = module.name + ".weight";
  const std::optional<Scheme> scheme =
      dialect_.scheme_of ? dialect_.scheme_of(module) : unannounced_scheme(ledger_, module);
  if (dummy_type_) {
    if (!scheme || scheme->usually_plain) {
      return random_weight(name, *dummy_type_, module.rows, module.columns);
    }
    return random_weight(name, format_of(*scheme, module), module.rows, module.columns);
  }

  const StoredTensor* stored = find_codes(ledger_, module.name);
  const bool is_plain = stored != nullptr && stored->float_type();
  if (stored != nullptr && !is_plain && !scheme) {
    stored->reject(fmt::format("is stored as {}, but the config does not quantize {}", stored->type,
                               module.name));
  }
  if (!scheme || (is_plain && scheme->may_be_plain)) {
    return take_plain(name, {module.rows, module.columns});
  }
  if (is_plain) {
    stored->reject(fmt::format("is stored as {}, but the config makes it {}", stored->type,
                               format_of(*scheme, module).describe(module.columns)));
  }
  quantized_modules_.push_back(module.name);
  return take_quantized(ledger_, module, *scheme);
}

Weight WeightStore::take_vector(const std::string& name, size_t size) {
  return dummy_type_ ? random_weight(name, *dummy_type_, 1, size) : take_plain(name, {size});
}

CacheScales WeightStore::take_cache_scales(const std::string& attention, size_t heads) {
  if (dummy_type_) return {};
  return checkpoint::take_cache_scales(ledger_, attention, heads, dialect_.cache_scales);
}

Weight WeightStore::take_plain(const std::string& name, const Shape& shape) {
  const StoredTensor tensor = ledger_.take(name);
  tensor.expect_type({"BF16", "F16", "F32"});
  tensor.expect_shape({shape});
  const DType dtype = *tensor.float_type();
  return {
      name, dtype, shape.size() == 2 ? shape.front() : 1, shape.back(),
      [file = tensor.file, offset = tensor.offset, dtype](size_t first, std::span<std::byte> out) {
        file->read(offset + first * size_of(dtype), out);
      }};
}

bool WeightStore::set_aside_if_copy(const Weight& weight, const Weight& original) {
  const bool assumed = contents_ == Contents::kHeaders;
  if (weight.quantization() && weight.format() != original.format()) return false;
  if (!assumed && !same_values(weight, original)) return false;
  ledger_.set_aside(weight.name(),
                    fmt::format("{} copy of {}", assumed ? "presumably a" : "a", original.name()));
  return true;
}

void WeightStore::finish() {
  // Older quantizers write these whether or not the model or the scheme has them.
  for (const std::string& module : quantized_modules_) {
    for (const char* suffix : {".bias", ".weight_zero_point", ".input_zero_point"}) {
      ledger_.set_aside_if_zero(module + suffix);
    }
  }
  ledger_.check_all_claimed();
}

}  // namespace isoline::checkpoint
