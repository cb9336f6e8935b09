#include "config/config_file.h"

#include <yaml-cpp/yaml.h>

#include <cmath>
#include <set>

#include "base/error.h"
#include "base/file.h"
#include "base/json.h"
#include "base/strings.h"
#include "config/values.h"
#include "text/unicode.h"

namespace isoline::config {
namespace {

constexpr size_t kMaxFileBytes = size_t{1} << 20U;
constexpr size_t kMaxValues = 100'000;  // Aliases can make many of few bytes.

Json scalar(const YAML::Node& node) {
  const std::string& text = node.Scalar();
  if (node.Tag() != "?") return text;  // It is quoted.
  if (const std::optional<bool> truth = as_boolean(text)) return *truth;
  const std::string numeral = plain_numeral(text);
  const std::optional<double> real = parse_number<double>(numeral);
  if (!real || !std::isfinite(*real)) return text;
  if (numeral.find_first_of(".eE") != numeral.npos) return *real;
  // With a leading zero it stays text, as YAML's versions disagree on its base.
  return Json::accept(numeral) ? Json::parse(numeral) : Json(text);
}

class Converter {
 public:
  // A flag's own value stays text, for the flag to read. `level` counts the maps around the node.
  Json convert(const YAML::Node& node, size_t level, size_t depth) {
    if (depth > kMaxJsonDepth) reject("it is nested more than {} levels deep", kMaxJsonDepth);
    if (++values_ > kMaxValues) reject("it holds more than {} values", kMaxValues);
    if (node.IsScalar() && !text::is_valid_utf8(node.Scalar())) {
      reject("line {} is not valid UTF-8; save the file as UTF-8", node.Mark().line + 1);
    }
    if (node.IsScalar()) return level > 1 ? scalar(node) : Json(node.Scalar());
    if (node.IsNull()) return nullptr;
    if (node.IsMap()) return convert_map(node, level, depth);
    Json list = Json::array();
    for (const auto& item : node) list.push_back(convert(item, level, depth + 1));
    return list;
  }

 private:
  Json convert_map(const YAML::Node& node, size_t level, size_t depth) {
    Json json = Json::object();
    Json merged = Json::array();
    std::set<std::string> keys;
    for (const auto& entry : node) {
      const auto key = entry.first.as<std::string>();
      if (!keys.insert(key).second) reject("it lists '{}' twice", key);
      // To YAML, {a: 0,6} is a zero and then a key without a value.
      if (entry.second.IsNull() && parse_number<double>(key)) {
        reject("line {} has a comma in a number, before '{}'; decimals take a point",
               entry.first.Mark().line + 1, key);
      }
      if (key == "<<" && entry.first.Tag() == "?") {
        merged = convert(entry.second, level, depth + 1);
      } else {
        append_member(json, key, convert(entry.second, level + 1, depth + 1));
      }
    }
    // A map's own keys win over merged ones, and of those the earlier.
    for (const Json& other : merged.is_array() ? merged : Json::array({merged})) {
      if (!other.is_object()) reject("'<<' near line {} must name maps", node.Mark().line + 1);
      for (const auto& [key, value] : other.items()) {
        if (keys.insert(key).second) append_member(json, key, value);
      }
    }
    return json;
  }

  size_t values_ = 0;
};

}  // namespace

std::optional<bool> as_boolean(const std::string& text) {
  const std::string word = ascii_lower(text);
  if (word == "true" || word == "yes" || word == "on") return true;
  return word == "false" || word == "no" || word == "off" ? std::optional(false) : std::nullopt;
}

Json read_config_file(const std::filesystem::path& path) {
  if (File(path).size() > kMaxFileBytes) reject("it is over the limit of {} bytes", kMaxFileBytes);
  try {
    const std::vector<YAML::Node> documents =
        YAML::LoadAll(replace_all(replace_all(read_text_file(path), "\r\n", "\n"), "\r", "\n"));
    if (documents.size() > 1) reject("it holds more than one YAML document");
    if (documents.empty() || documents[0].IsNull()) return Json::object();
    if (!documents[0].IsMap()) reject("it must map flags to their values, as in 'port: 8000'");
    return Converter().convert(documents[0], 0, 0);
  } catch (const YAML::Exception& error) {
    reject("it is not valid YAML: line {}: {}", error.mark.line + 1, error.msg);
  }
}

}  // namespace isoline::config
