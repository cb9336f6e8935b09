#pragma once

#include <map>
#include <optional>

#include "base/json_fields.h"
#include "checkpoint/packing.h"
#include "checkpoint/quantization.h"

// What weights.json says: where each weight is, and how it is laid out.
namespace isoline::artifact {

inline constexpr size_t kAlignment = 64;  // Of every address.

// What weights of one kind have in common.
struct Form {
  size_t columns;
  DType dtype;
  std::optional<checkpoint::Quantization> quantization;  // Without its tables by column.
  checkpoint::PanelLayout layout;
};

struct Address {
  size_t file;
  size_t offset;

  auto operator<=>(const Address&) const = default;
};

struct Entry {
  std::string name;
  size_t form;
  size_t rows;
  Address panels;
  std::optional<Address> groups;          // A uint32 for each column.
  std::optional<Address> column_factors;  // A float32 for each column.
  float divisor = 1;                      // With another, each row's factor is its reciprocal.
};

struct WeightIndex {
  // Checks each number's range, and leaves the layouts to the Unpacker.
  static WeightIndex parse(const JsonFields& fields);
  std::string text() const;

  std::vector<Form> forms;
  std::vector<Entry> entries;
  std::map<std::string, checkpoint::CacheScales> cache_scales;  // By attention.
};

std::string weight_file(size_t index);

}  // namespace isoline::artifact
