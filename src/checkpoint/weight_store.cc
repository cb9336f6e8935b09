#include "checkpoint/weight_store.h"

#include <numeric>

#include "base/error.h"
#include "base/strings.h"
#include "checkpoint/dummy.h"
#include "checkpoint/plain_weight.h"
#include "checkpoint/quant_configs/scales.h"
#include "checkpoint/quant_configs/stored_matrix.h"
#include "checkpoint/tensor_names.h"

namespace isoline::checkpoint {
namespace {

// Some releases of transformers put a wrapper's prefix on again each time they save.
StoredTensors without_repeated_prefixes(StoredTensors tensors) {
  constexpr std::string_view kTwice = "language_model.language_model.";
  StoredTensors renamed;
  for (auto& [stored_name, tensor] : tensors) {
    std::string name = stored_name;
    while (name.find(kTwice) != name.npos) name = replace_all(name, kTwice, "language_model.");
    name = replace_all(name, "language_model.visual.", "visual.");
    const auto [entry, is_new] = renamed.try_emplace(name, std::move(tensor));
    if (!is_new) entry->second.reject(fmt::format("is also stored as {}", stored_name));
  }
  return renamed;
}

// A model that was saved without its head lacks the prefix too.
StoredTensors under_model(StoredTensors tensors) {
  StoredTensors renamed;
  for (auto& [name, tensor] : tensors) {
    renamed.emplace(name.starts_with("lm_head.") ? name : "model." + name, std::move(tensor));
  }
  return renamed;
}

// As the class with a vision tower names it if the checkpoint has none, and the other way round.
Module respelled(Module module) {
  constexpr std::string_view kBare = "model.";
  constexpr std::string_view kWrapped = "model.language_model.";
  if (module.name.starts_with(kWrapped)) {
    module.name.replace(0, kWrapped.size(), kBare);
  } else if (module.name.starts_with(kBare)) {
    module.name.replace(0, kBare.size(), kWrapped);
  }
  return module;
}

}  // namespace

WeightStore WeightStore::open(const Folder& folder, StoredTensors stored, QuantConfig quant_config,
                              Contents contents) {
  StoredTensors tensors = without_repeated_prefixes(std::move(stored));
  if (contents == Contents::kHeaders) {
    for (auto& [name, tensor] : tensors) tensor.file = nullptr;
  }
  if (tensors.contains("embed_tokens.weight") ||
      tensors.contains("language_model.embed_tokens.weight")) {
    tensors = under_model(std::move(tensors));
  }
  WeightStore store;
  StoredTensors renamed;
  for (auto& [stored_name, tensor] : tensors) {
    const std::string name = modern_name(stored_name);
    const auto [entry, is_new] = renamed.try_emplace(name, std::move(tensor));
    if (!is_new) entry->second.reject(fmt::format("is also stored as {}", stored_name));
    if (name == stored_name) continue;
    store.stored_names_[name.substr(0, name.rfind('.'))] =
        stored_name.substr(0, stored_name.rfind('.'));
  }
  store.ledger_ = {folder.path.string(), std::move(renamed)};
  store.quant_config_ = std::move(quant_config);
  store.contents_ = contents;
  return store;
}

WeightStore WeightStore::of(Catalog catalog, const std::string& source) {
  StoredTensors names;
  for (const auto& [name, weight] : catalog.weights) names[name] = {name, source};
  WeightStore store;
  store.ledger_ = {source, std::move(names)};
  store.catalog_ = std::move(catalog);
  return store;
}

WeightStore WeightStore::dummy(DType dtype, QuantConfig quant_config) {
  WeightStore store;
  store.quant_config_ = std::move(quant_config);
  store.dummy_type_ = dtype;
  return store;
}

bool WeightStore::has_matrix(const std::string& module) const {
  return find_codes(ledger_, module) != nullptr;
}

Weight WeightStore::take_matrix(const Module& module) {
  return record(catalog_ ? take_listed(module.name + ".weight", module.rows, module.columns)
                         : read_matrix(module));
}

Weight WeightStore::take_transposed(const std::string& name, size_t rows, size_t columns) {
  if (catalog_) return record(take_listed(name, rows, columns));
  if (dummy_type_) return take_tensor(name, {rows, columns});
  StoredTensor tensor = ledger_.take(name);
  tensor.expect_floats();
  tensor.expect_shape({{columns, rows}});
  tensor.shape = {rows, columns};
  tensor.column_stride = rows;
  return record(plain_weight(name, tensor));
}

Weight WeightStore::take_tensor(const std::string& name, const Shape& shape) {
  if (!catalog_ && !dummy_type_) return record(read_tensor(name, shape));
  const size_t rows = shape.size() > 1 ? shape.front() : 1;
  const size_t columns =
      std::reduce(shape.begin(), shape.end(), size_t{1}, std::multiplies()) / rows;
  if (dummy_type_) return record(random_weight(name, *dummy_type_, rows, columns));
  Weight weight = take_listed(name, rows, columns);
  if (weight.quantization()) fail("tensor {} must not be quantized", name);
  return record(std::move(weight));
}

Weight WeightStore::take_listed(const std::string& name, size_t rows, size_t columns) {
  StoredTensor listed = ledger_.take(name);
  const Weight& weight = catalog_->weights.at(name);
  listed.shape = {weight.rows(), weight.columns()};
  listed.expect_shape({{rows, columns}});
  return weight;
}

Weight WeightStore::record(Weight weight) {
  taken_.weights.insert_or_assign(weight.name(), weight);
  return weight;
}

Weight WeightStore::read_matrix(const Module& module) {
  const std::string name = module.name + ".weight";
  const std::optional<Scheme> scheme = scheme_of(module);
  if (dummy_type_) {
    if (!scheme || scheme->usually_plain) {
      return random_weight(name, *dummy_type_, module.rows, module.columns, module.dummy_gain);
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
    return read_tensor(name, {module.rows, module.columns});
  }
  if (is_plain) {
    stored->reject(fmt::format("is stored as {}, but the config makes it {}", stored->type,
                               format_of(*scheme, module).describe(module.columns)));
  }
  quantized_modules_.push_back(module.name);
  return take_quantized(ledger_, module, *scheme);
}

Weight WeightStore::read_tensor(const std::string& name, const Shape& shape) {
  const StoredTensor tensor = ledger_.take(name);
  tensor.expect_floats();
  tensor.expect_shape({shape});
  return plain_weight(name, tensor);
}

void WeightStore::expect_integers(const std::string& name, const std::vector<int64_t>& values) {
  if (ledger_.find(name) == nullptr) return;
  const StoredTensor tensor = ledger_.take(name);
  tensor.expect_shape({{values.size()}});
  if (tensor.file && tensor.read_integers() != values)
    tensor.reject("is not what config.json gives");
  ledger_.set_aside(name, "recomputed from the config");
}

CacheScales WeightStore::take_cache_scales(const std::string& attention, size_t heads) {
  if (dummy_type_ || (catalog_ && !catalog_->cache_scales.contains(attention))) return {};
  CacheScales scales = catalog_ ? catalog_->cache_scales.at(attention)
                                : checkpoint::take_cache_scales(ledger_, attention, heads,
                                                                quant_config_.cache_scales);
  for (const std::vector<float>* each : {&scales.keys, &scales.values}) {
    if (each->empty()) continue;
    if (each->size() != heads)
      fail("the cache scales of {} are not for {} heads", attention, heads);
    taken_.cache_scales[attention] = scales;
  }
  return scales;
}

void WeightStore::unstack(const ExpertShape& experts) {
  if (catalog_) return;
  const std::optional<Scheme> scheme = scheme_of(
      {experts.module + ".0.gate_proj", Module::Role::kProjection, experts.width, experts.inputs});
  unstack_experts(ledger_, experts, scheme ? scheme->block_rows : std::nullopt);
}

std::optional<Scheme> WeightStore::scheme_of(const Module& module) const {
  if (!quant_config_.scheme_of) return unannounced_scheme(ledger_, module);
  // A config may know a module by either name.
  Module as_stored = module;
  if (stored_names_.contains(module.name)) as_stored.name = stored_names_.at(module.name);
  std::optional<Scheme> scheme = quant_config_.scheme_of(as_stored);
  if (module.plain == Module::Plain::kIfListed) return scheme;

  const StoredTensor* stored = find_codes(ledger_, module.name);
  if (!scheme && stored != nullptr && !stored->float_type()) {
    scheme = quant_config_.scheme_of(module);
    if (!scheme) scheme = quant_config_.scheme_of(respelled(module));
  }
  if (scheme) {
    scheme->may_be_plain = true;
    scheme->usually_plain |= module.plain == Module::Plain::kUsually;
  }
  return scheme;
}

bool WeightStore::set_aside_if_copy(const Weight& weight, const Weight& original) {
  const bool assumed = contents_ == Contents::kHeaders;
  if (weight.quantization() && weight.format() != original.format()) return false;
  if (!assumed && !same_values(weight, original)) return false;
  taken_.weights.erase(weight.name());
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
