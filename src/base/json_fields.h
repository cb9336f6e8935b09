#pragma once

#include <filesystem>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace isoline {

using Json = nlohmann::ordered_json;

// Typed access to the members of a JSON object. A null member counts as absent. A missing or
// mistyped one throws an InputError that names the source and the member's path.
//
// T may be bool, int32_t, int64_t, size_t, double, std::string or JsonFields.
class JsonFields {
 public:
  // `source` names the file, for messages; it may be empty.
  JsonFields(Json object, std::string source);
  static JsonFields read(const std::filesystem::path& path);
  static JsonFields parse(std::string_view text, const std::string& source);
  // A copy, with one member set.
  JsonFields with(const std::string& key, Json value) const;
  // A copy, with those members of a JSON text that this object leaves out.
  JsonFields with_defaults(std::string_view defaults) const;

  const Json& json() const { return *object_; }
  const Json* find(std::string_view key) const;
  bool has(std::string_view key) const { return find(key) != nullptr; }
  bool is_null(std::string_view key) const;  // Written out as null, rather than left out.
  std::vector<std::string> keys() const;
  // Refuses any other key as not supported.
  void allow_only(std::initializer_list<std::string_view> known) const;

  template <typename T>
  std::optional<T> get(std::string_view key) const;

  template <typename T>
  T get(std::string_view key, T fallback) const {
    return get<T>(key).value_or(std::move(fallback));
  }

  template <typename T>
  T require(std::string_view key) const {
    std::optional<T> value = get<T>(key);
    if (!value) reject(key, "is missing");
    return *std::move(value);
  }

  // An array of T. A lone T is a list of one, and an absent member an empty list.
  template <typename T>
  std::vector<T> list(std::string_view key) const;

  // Reads `value`, found somewhere inside this object, and calls it `key` in messages.
  template <typename T>
  T convert(const Json& value, std::string_view key) const;

  // Throws "SOURCE: 'PATH.KEY' PROBLEM".
  [[noreturn]] void reject(std::string_view key, std::string_view problem) const;

 private:
  JsonFields(const JsonFields& parent, const Json& object, std::string_view key);

  std::shared_ptr<const Json> object_;
  std::string source_;
  std::string path_;  // Empty, or ending in a dot.
};

}  // namespace isoline
