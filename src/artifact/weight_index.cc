#include "artifact/weight_index.h"

#include <fmt/format.h>

#include "artifact/type_names.h"
#include "backends/interface/quant_blocks.h"
#include "base/json.h"

namespace isoline::artifact {
namespace {

using checkpoint::Code;
using checkpoint::Digits;
using checkpoint::Field;
using checkpoint::PanelLayout;

// These keep every product of an index and a stride far below 2^64.
constexpr size_t kMaxIndex = size_t{1} << 24U;
constexpr size_t kMaxBits = size_t{1} << 35U;
constexpr size_t kMaxDigitCount = 8;
constexpr size_t kMaxPanelRows = 4096;

constexpr std::array<Spelling<Code>, 8> kCodes{{{Code::kUint8, "uint8"},
                                                {Code::kUint6, "uint6"},
                                                {Code::kUint5, "uint5"},
                                                {Code::kUint3, "uint3"},
                                                {Code::kIq4, "iq4"},
                                                {Code::kUint4, "uint4"},
                                                {Code::kE2m1, "e2m1"},
                                                {Code::kE4m3, "e4m3"}}};
constexpr std::array<Spelling<DType>, 5> kScaleTypes{{kFloatTypes[0],
                                                      kFloatTypes[1],
                                                      kFloatTypes[2],
                                                      {DType::kE4m3, "e4m3"},
                                                      {DType::kE8m0, "e8m0"}}};
constexpr std::array<std::pair<const char*, Field PanelLayout::*>, 8> kFields{
    {{"values", &PanelLayout::values},
     {"high_bits", &PanelLayout::high_bits},
     {"offsets", &PanelLayout::offsets},
     {"sub_scales", &PanelLayout::sub_scales},
     {"sub_offsets", &PanelLayout::sub_offsets},
     {"scales", &PanelLayout::scales},
     {"zeros", &PanelLayout::zeros},
     {"factors", &PanelLayout::factors}}};

size_t within(const JsonFields& fields, std::string_view key, size_t least, size_t most) {
  const auto value = fields.require<size_t>(key);
  if (value < least || value > most) fields.reject(key, "is out of range");
  return value;
}

Digits read_digits(const JsonFields& field, std::string_view key) {
  Digits digits;
  for (const JsonFields& digit : field.list<JsonFields>(key)) {
    digits.push_back({within(digit, "radix", 0, kMaxIndex), within(digit, "stride", 0, kMaxBits)});
  }
  if (digits.size() > kMaxDigitCount) field.reject(key, "has too many digits");
  return digits;
}

Json to_json(const Digits& digits) {
  Json list = Json::array();
  for (const auto& [radix, stride] : digits) list.push_back({{"radix", radix}, {"stride", stride}});
  return list;
}

Form read_form(const JsonFields& fields) {
  Form form{within(fields, "columns", 1, kMaxIndex), DType::kF32};
  PanelLayout& layout = form.layout;
  layout.panel_rows = within(fields, "panel_rows", 1, kMaxPanelRows);
  layout.panel_bytes = within(fields, "panel_bytes", 1, kMaxBits / 8);
  for (const auto& [key, member] : kFields) {
    const auto field = fields.get<JsonFields>(key);
    if (!field) continue;
    (layout.*member).first = within(*field, "first", 0, kMaxBits);
    (layout.*member).by_row = read_digits(*field, "by_row");
    (layout.*member).by_index = read_digits(*field, "by_index");
  }
  if (!fields.has("code")) {
    form.dtype = read_spelled(fields, "type", kFloatTypes);
    return form;
  }

  const Code code = read_spelled(fields, "code", kCodes);
  const size_t group = within(fields, "group", 1, form.columns + kMaxPanelRows);
  const DType scale_type = read_spelled(fields, "scale_type", kScaleTypes);
  form.quantization = {code, group, scale_type, fields.has("zeros"), fields.has("factors")};
  form.quantization->has_offsets = fields.has("offsets");
  form.quantization->is_rotated = fields.get("rotated", false);
  if (fields.has("sub_scales"))
    form.quantization->groups_per_scale = within(fields, "groups_per_scale", 2, kMaxPanelRows);
  layout.group_places = within(fields, "group_places", group, group + kMaxPanelRows);
  layout.wide_scales = fields.require<bool>("wide_scales");
  layout.scale_gain = within(fields, "scale_gain", 1, kMaxBits);
  const bool splits_pairs = group < form.columns && group % 2 == 1;
  if ((fields.has("zeros") && !is_integer(code)) || !backends::has_kernels(*form.quantization) ||
      (code == Code::kE4m3 && (fields.has("factors") || splits_pairs))) {
    fields.reject("code", "does not go with the rest of its form");
  }
  return form;
}

Json to_json(const Form& form) {
  const PanelLayout& layout = form.layout;
  Json json = {{"columns", form.columns}};
  if (const auto& format = form.quantization) {
    json["code"] = spell(format->code, kCodes);
    json["group"] = format->group;
    json["scale_type"] = spell(format->scale_type, kScaleTypes);
    if (format->has_sub_scales()) json["groups_per_scale"] = format->groups_per_scale;
    if (format->is_rotated) json["rotated"] = true;
    json["group_places"] = layout.group_places;
    json["wide_scales"] = layout.wide_scales;
    json["scale_gain"] = layout.scale_gain;
  } else {
    json["type"] = spell(form.dtype, kFloatTypes);
  }
  json["panel_rows"] = layout.panel_rows;
  json["panel_bytes"] = layout.panel_bytes;
  for (const auto& [key, member] : kFields) {
    const Field& field = layout.*member;
    if (field == Field{}) continue;
    json[key] = {{"first", field.first},
                 {"by_row", to_json(field.by_row)},
                 {"by_index", to_json(field.by_index)}};
  }
  return json;
}

Address read_address(const JsonFields& fields, std::string_view key) {
  const std::vector<size_t> pair = fields.list<size_t>(key);
  if (pair.size() != 2) fields.reject(key, "must be a file and an offset");
  return {pair[0], pair[1]};
}

Entry read_entry(const JsonFields& fields, size_t forms) {
  Entry entry{fields.require<std::string>("name")};
  entry.form = fields.require<size_t>("form");
  if (entry.form >= forms) fields.reject("form", "is out of range");
  entry.rows = within(fields, "rows", 1, kMaxIndex);
  entry.panels = read_address(fields, "at");
  if (fields.has("groups")) entry.groups = read_address(fields, "groups");
  if (fields.has("column_factors")) entry.column_factors = read_address(fields, "column_factors");
  entry.divisor = static_cast<float>(fields.get("divisor", 1.0));
  return entry;
}

Json to_json(const Entry& entry) {
  Json json = {{"name", entry.name}, {"form", entry.form}, {"rows", entry.rows}};
  const auto add = [&](const char* key, const std::optional<Address>& address) {
    if (address) json[key] = {address->file, address->offset};
  };
  add("at", entry.panels);
  add("groups", entry.groups);
  add("column_factors", entry.column_factors);
  if (entry.divisor != 1) json["divisor"] = entry.divisor;
  return json;
}

}  // namespace

WeightIndex WeightIndex::parse(const JsonFields& fields) {
  WeightIndex index;
  for (const JsonFields& form : fields.list<JsonFields>("forms")) {
    index.forms.push_back(read_form(form));
  }
  for (const JsonFields& entry : fields.list<JsonFields>("weights")) {
    index.entries.push_back(read_entry(entry, index.forms.size()));
  }
  for (const JsonFields& stored : fields.list<JsonFields>("cache_scales")) {
    checkpoint::CacheScales& scales = index.cache_scales[stored.require<std::string>("name")];
    for (const auto& [key, list] : {std::pair("keys", &scales.keys), {"values", &scales.values}}) {
      for (const double scale : stored.list<double>(key))
        list->push_back(static_cast<float>(scale));
    }
  }
  return index;
}

std::string WeightIndex::text() const {
  std::array<std::vector<std::string>, 3> lines;
  for (const Form& form : forms) lines[0].push_back(to_text(to_json(form)));
  for (const Entry& entry : entries) lines[1].push_back(to_text(to_json(entry)));
  for (const auto& [name, scales] : cache_scales) {
    lines[2].push_back(to_text({{"name", name}, {"keys", scales.keys}, {"values", scales.values}}));
  }
  return fmt::format("{{\"forms\": [\n{}\n], \"weights\": [\n{}\n], \"cache_scales\": [\n{}\n]}}\n",
                     fmt::join(lines[0], ",\n"), fmt::join(lines[1], ",\n"),
                     fmt::join(lines[2], ",\n"));
}

std::string weight_file(size_t index) { return fmt::format("weights-{}.bin", index); }

}  // namespace isoline::artifact
