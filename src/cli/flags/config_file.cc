#include "cli/flags/config_file.h"

#include <yaml-cpp/yaml.h>

#include <set>

#include "base/error.h"
#include "base/file.h"
#include "base/json.h"
#include "base/strings.h"
#include "text/unicode.h"

namespace isoline::cli {
namespace {

constexpr size_t kMaxFileBytes = size_t{1} << 20U;
constexpr size_t kMaxValues = 100'000;  // Aliases can make many of few bytes.

Json scalar(const YAML::Node& node) {
  const std::string& text = node.Scalar();
  if (node.Tag() != "?") return text;  // It is quoted.
  if (const std::optional<bool> truth = as_boolean(text)) return *truth;
  const Json number = parse_number<double>(text) ? Json::parse(text, nullptr, false) : Json();
  return number.is_number() ? number : Json(text);
}

Json convert(const YAML::Node& node, size_t depth, bool typed, size_t& values) {
  if (depth > kMaxJsonDepth) reject("it is nested more than {} levels deep", kMaxJsonDepth);
  if (++values > kMaxValues) reject("it holds more than {} values", kMaxValues);
  if (node.IsScalar() && !text::is_valid_utf8(node.Scalar())) {
    reject("line {} is not valid UTF-8; save the file as UTF-8", node.Mark().line + 1);
  }
  if (node.IsScalar()) return typed ? scalar(node) : Json(node.Scalar());
  if (node.IsNull()) return nullptr;
  Json json = node.IsMap() ? Json::object() : Json::array();
  std::set<std::string> keys;
  for (const auto& entry : node) {
    if (node.IsSequence()) {
      json.push_back(convert(entry, depth + 1, typed, values));
      continue;
    }
    const auto key = entry.first.as<std::string>();
    if (!keys.insert(key).second) reject("it lists '{}' twice", key);
    // To YAML, {a: 0,6} is a zero and then a key without a value.
    if (entry.second.IsNull() && parse_number<double>(key)) {
      reject("line {} has a comma in a number, before '{}'; decimals take a point",
             entry.first.Mark().line + 1, key);
    }
    append_member(json, key, convert(entry.second, depth + 1, depth > 0, values));
  }
  return json;
}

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
    size_t values = 0;
    return convert(documents[0], 0, false, values);
  } catch (const YAML::Exception& error) {
    reject("it is not valid YAML: line {}: {}", error.mark.line + 1, error.msg);
  }
}

}  // namespace isoline::cli
