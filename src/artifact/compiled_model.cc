#include "artifact/compiled_model.h"

#include <algorithm>
#include <cstring>

#include "artifact/checksum.h"
#include "artifact/damage.h"
#include "artifact/unpacker.h"
#include "checkpoint/file_names.h"

namespace isoline::artifact {

using checkpoint::Quantization;
using checkpoint::Weight;

// Makes a weight of each entry of the index.
class CompiledModel::Reader {
 public:
  Reader(const CompiledModel& model, const WeightIndex& index, bool in_place)
      : model_(model), index_(index), in_place_(in_place), shared_(index.forms.size()) {}

  Weight read(const Entry& entry) {
    const Form& form = index_.forms[entry.form];
    const size_t bytes = ceil_div(entry.rows, form.layout.panel_rows) * form.layout.panel_bytes;
    const std::byte* panels = find(entry.panels, bytes);
    auto& [unpacker, layout] = shared_[entry.form];
    if (!unpacker) {
      unpacker = std::make_shared<const Unpacker>(form);
      layout = std::make_shared<const checkpoint::PanelLayout>(form.layout);
    }
    const checkpoint::Packing packing{layout, file_of(entry.panels), panels, in_place_};
    const Weight weight = form.quantization ? quantized(entry, form, packing, unpacker)
                                            : plain(entry, form, packing, unpacker);
    return model_.has_weights_ ? weight.packed_as(packing) : weight;
  }

 private:
  using SharedUnpacker = std::shared_ptr<const Unpacker>;
  using Groups = std::shared_ptr<const std::vector<uint32_t>>;

  static Weight plain(const Entry& entry, const Form& form, const checkpoint::Packing& packing,
                      const SharedUnpacker& unpacker) {
    return {entry.name, form.dtype, entry.rows, form.columns,
            [packing, unpacker, columns = form.columns](size_t first, std::span<std::byte> out) {
              unpacker->read_values(packing.data, first / columns, out);
              packing.file->check_unchanged();
            }};
  }

  Weight quantized(const Entry& entry, const Form& form, const checkpoint::Packing& packing,
                   const SharedUnpacker& unpacker) {
    Quantization format = *form.quantization;
    if (model_.has_weights_ && entry.groups) format.reordering = groups(*entry.groups, form);
    if (model_.has_weights_ && entry.column_factors) {
      format.column_factors = column_factors(*entry.column_factors, form.columns);
    }
    return {entry.name, format, entry.rows, form.columns,
            [packing, unpacker, format, divisor = entry.divisor](checkpoint::Rows rows) {
              checkpoint::QuantizedRows out = unpacker->read_codes(packing.data, format, rows);
              packing.file->check_unchanged();
              if (divisor != 1) std::ranges::fill(out.factors, 1);
              out.divisor = divisor;
              return out;
            }};
  }

  Groups groups(Address address, const Form& form) const {
    const Quantization& format = *form.quantization;
    auto group_of = table<uint32_t>(address, form.columns);
    std::vector<size_t> sizes(format.groups(form.columns));
    for (const uint32_t group : group_of) {
      if (format.code == checkpoint::Code::kE4m3 || format.is_rotated || group >= sizes.size() ||
          ++sizes[group] > format.group) {
        reject("a table of groups does not fit its matrix");
      }
    }
    return std::make_shared<const std::vector<uint32_t>>(std::move(group_of));
  }

  // Matrices that share these share the rounding of their inputs too.
  checkpoint::ColumnFactors column_factors(Address address, size_t columns) {
    checkpoint::ColumnFactors& factors = column_factors_[{address, columns}];
    if (!factors) {
      factors = std::make_shared<const Lazy<std::vector<float>>>(
          [values = table<float>(address, columns)]() mutable { return std::move(values); });
    }
    return factors;
  }

  template <typename T>
  std::vector<T> table(Address address, size_t count) const {
    const std::byte* stored = find(address, count * sizeof(T));
    std::vector<T> values(count);
    std::memcpy(values.data(), stored, count * sizeof(T));
    return values;
  }

  std::shared_ptr<const MappedFile> file_of(Address address) const {
    return model_.has_weights_ ? model_.mapped_.at(weight_file(address.file)) : nullptr;
  }

  const std::byte* find(Address address, size_t bytes) const {
    const auto file = model_.manifest_.files.find(weight_file(address.file));
    const size_t size = file == model_.manifest_.files.end() ? 0 : file->second.bytes;
    if (address.offset > size || bytes > size - address.offset ||
        address.offset % kAlignment != 0) {
      reject("it places a weight outside {}, or at an odd offset", weight_file(address.file));
    }
    return model_.has_weights_ ? file_of(address)->bytes().data() + address.offset : nullptr;
  }

  const CompiledModel& model_;
  const WeightIndex& index_;
  bool in_place_;
  std::vector<std::pair<SharedUnpacker, std::shared_ptr<const checkpoint::PanelLayout>>> shared_;
  std::map<std::pair<Address, size_t>, checkpoint::ColumnFactors> column_factors_;
};

CompiledModel::CompiledModel(std::filesystem::path folder, Manifest manifest,
                             checkpoint::Contents contents, ThreadPool& pool)
    : folder_(std::move(folder)),
      manifest_(std::move(manifest)),
      has_weights_(contents == checkpoint::Contents::kWeights) {
  // All sizes come first, since they cost nothing.
  for (const auto& [name, record] : manifest_.files) {
    if (!has_weights_ && checkpoint::holds_packed_weights(name)) continue;
    if (!exists(folder_ / name)) throw Damage(folder_ / name, "it is missing");
    const auto& file = mapped_[name] = std::make_shared<const MappedFile>(folder_ / name);
    if (file->bytes().size() != record.bytes) {
      throw Damage(file->path(), fmt::format("it has {} bytes, and was written with {}",
                                             file->bytes().size(), record.bytes));
    }
  }
  for (const auto& [name, file] : mapped_) {
    if (checksum_of(file->bytes(), pool) != manifest_.files.at(name).checksum) {
      throw Damage(file->path(), "it does not match its checksum");
    }
  }
  std::erase_if(mapped_,
                [](const auto& file) { return !checkpoint::holds_packed_weights(file.first); });

  const auto refuse_unlisted = [&](const char* name) {
    if (manifest_.files.contains(name) || !exists(folder_ / name)) return;
    fail("{} was not compiled with the model, and could change its meaning; remove it",
         (folder_ / name).string());
  };
  std::ranges::for_each(checkpoint::kTokenizerFiles, refuse_unlisted);
  std::ranges::for_each(checkpoint::kSettingsFiles, refuse_unlisted);
}

checkpoint::Catalog CompiledModel::catalog(bool in_place) const {
  const std::filesystem::path path = folder_ / checkpoint::kLayoutsFile;
  try {
    const WeightIndex index = WeightIndex::parse(JsonFields::parse(read_text_file(path), "it"));
    Reader reader(*this, index, in_place);
    checkpoint::Catalog catalog;
    catalog.cache_scales = index.cache_scales;
    for (const Entry& entry : index.entries)
      catalog.weights.emplace(entry.name, reader.read(entry));
    return catalog;
  } catch (const InputError& error) {
    throw Damage(path, error.what());
  }
}

}  // namespace isoline::artifact
