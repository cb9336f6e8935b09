#include "base/json.h"

#include <algorithm>
#include <unordered_map>
#include <vector>

#include "base/error.h"
#include "base/file.h"
#include "base/strings.h"

namespace isoline {
namespace {

// What an editor or its user may have done, where the library's message would not say.
std::string_view slip_at(std::string_view text, size_t offset) {
  if (is_utf16(text)) return "; it is UTF-16, and must be UTF-8";
  const std::string_view rest = text.substr(std::min(offset, text.size()));
  if (rest.starts_with("//") || rest.starts_with("/*")) return "; JSON has no comments";
  const bool closes = rest.starts_with('}') || rest.starts_with(']');
  return closes && trim(text.substr(0, offset)).ends_with(',')
             ? "; no comma may follow the last item"
             : "";
}

// The library's own builder searches an ordered object on every insertion, which is quadratic, and
// bounds neither depth nor size.
class Builder final : public Json::json_sax_t {
 public:
  Builder(std::string_view text, std::string_view source, const JsonRules& rules)
      : text_(text), source_(source), rules_(rules) {}

  Json take_result() { return std::move(values_.front()); }

  bool null() override { return add(nullptr); }
  bool boolean(bool value) override { return add(value); }
  bool number_integer(int64_t value) override { return add(value); }
  bool number_unsigned(uint64_t value) override { return add(value); }
  bool number_float(double value, const std::string& /*text*/) override { return add(value); }
  bool string(std::string& value) override { return add(value); }
  bool binary(Json::binary_t& /*value*/) override { return false; }
  bool start_object(size_t /*size*/) override { return open(); }
  bool start_array(size_t /*size*/) override { return open(); }

  bool key(std::string& name) override {
    keys_.push_back(name);
    return true;
  }

  bool end_array() override {
    const auto first = values_.begin() + static_cast<ptrdiff_t>(starts_.back());
    return close(Json::array_t(std::move_iterator(first), std::move_iterator(values_.end())));
  }

  bool end_object() override {
    const size_t count = values_.size() - starts_.back();
    const size_t first_key = keys_.size() - count;
    Json object = Json::object();
    auto& members = object.get_ref<Json::object_t&>();
    members.reserve(count);
    std::unordered_map<std::string_view, Json*> seen(count);
    for (size_t i = 0; i < count; ++i) {
      const std::string& name = keys_[first_key + i];
      Json*& slot = seen[name];
      if (slot == nullptr) {
        slot = &members.emplace_back(name, nullptr).second;
      } else if (!rules_.allow_repeated_keys) {
        reject("{} lists '{}' twice", source_, name);
      }
      *slot = std::move(values_[starts_.back() + i]);
    }
    keys_.resize(first_key);
    return close(std::move(object));
  }

  bool parse_error(size_t position, const std::string& /*token*/,
                   const Json::exception& error) override {
    constexpr size_t kMaxShown = 200;
    std::string_view message = error.what();
    message.remove_prefix(message.find("] ") + 2);
    reject("{} is not valid JSON: {}{}", source_, message.substr(0, kMaxShown),
           slip_at(text_, position - 1));
  }

 private:
  bool add(Json value) {
    if (++count_ > rules_.max_values) {
      reject("{} holds more than {} JSON values", source_, rules_.max_values);
    }
    values_.push_back(std::move(value));
    return true;
  }

  bool open() {
    if (starts_.size() == kMaxJsonDepth) {
      reject("{} is nested more than {} levels deep", source_, kMaxJsonDepth);
    }
    starts_.push_back(values_.size());
    return true;
  }

  bool close(Json container) {
    values_.resize(starts_.back());
    starts_.pop_back();
    return add(std::move(container));
  }

  std::string_view text_;
  std::string_view source_;
  JsonRules rules_;
  size_t count_ = 0;
  std::vector<Json> values_;       // The members of every open container, outermost first.
  std::vector<std::string> keys_;  // Their names, for those in objects.
  std::vector<size_t> starts_;     // Where each open container's members begin in values_.
};

}  // namespace

Json parse_json(std::string_view text, std::string_view source, const JsonRules& rules) {
  Builder builder(text, source, rules);
  Json::sax_parse(text, &builder);
  // The library takes a NUL for the end of the text, and would drop whatever follows it.
  if (const size_t nul = text.find('\0'); nul != std::string_view::npos) {
    reject("{} is not valid JSON: byte {} is NUL", source, nul + 1);
  }
  return builder.take_result();
}

Json read_json_file(const std::filesystem::path& path) {
  return parse_json(read_text_file(path), path.string());
}

std::string to_text(const Json& value, int indent) {
  return value.dump(indent, ' ', false, Json::error_handler_t::replace);
}

void append_member(Json& object, std::string key, Json value) {
  object.get_ref<Json::object_t&>().emplace_back(std::move(key), std::move(value));
}

}  // namespace isoline
