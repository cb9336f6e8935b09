#include "base/error.h"
#include "base/json.h"
#include "base/strings.h"
#include "text/grammar/json_schema.h"
#include "text/grammar/schema.h"
#include "text/tools/tools.h"
#include "text/tools/value_scanner.h"

namespace isoline::text {
namespace {

constexpr std::string_view kFunctionClose = "</function>";
constexpr std::string_view kParameterOpen = "<parameter=";
constexpr std::string_view kParameterClose = "\n</parameter>";
constexpr std::string_view kNextParameter = "\n<parameter=";  // Models forget to close the last.

// Byte by byte, so the pieces need not be whole characters.
std::string escape(std::string_view text) {
  std::string escaped;
  for (const char byte : text) {
    const bool is_plain = static_cast<uint8_t>(byte) >= 0x20 && byte != '"' && byte != '\\';
    const std::string quoted = is_plain ? "" : to_text(std::string(1, byte));
    escaped += is_plain ? std::string(1, byte) : quoted.substr(1, quoted.size() - 2);
  }
  return escaped;
}

// A value is written bare, and only the tool's schema tells 12 from "12".
std::string as_json(const std::string& text, unsigned types) {
  // Templates print earlier calls with Python's spelling, and models follow them.
  static const std::map<std::string_view, std::string_view> kPython{
      {"True", "true"}, {"False", "false"}, {"None", "null"}};
  std::string_view spelling = trim(text);
  const bool may_be_text = spelling == "None" && (types & grammar::kString) != 0;
  if (kPython.contains(spelling) && !may_be_text) spelling = kPython.at(spelling);
  if (spelling.starts_with("\xEF\xBB\xBF")) return to_text(text);  // Only the parser skips that.
  try {
    const Json value = parse_json(spelling, "a parameter");
    if (!value.is_string() && (grammar::type_of(value) & types) != 0) return std::string(spelling);
  } catch (const InputError&) {
    return to_text(text);
  }
  return to_text(text);
}

// Writes the parameters as a JSON object. A string is passed on as it comes.
class XmlCallReader final : public CallReader {
 public:
  explicit XmlCallReader(const Tools& tools) : tools_(tools) {}

  Status read(char byte) override {
    held_ += byte;
    if (!name()) return read_name();
    return types_ ? read_value() : read_between_parameters();
  }

  void cut_short() override { write(value_); }

 private:
  Status read_name() {
    if (trim(held_).empty()) held_.clear();
    if (kFunctionOpen.starts_with(held_)) return Status::kReading;
    if (!held_.starts_with(kFunctionOpen) || held_.back() == '\n' ||
        held_.size() > kFunctionOpen.size() + kMaxToolNameBytes + 1) {
      return Status::kEnded;
    }
    if (held_.back() != '>') return Status::kReading;
    const std::string called = take_attribute(kFunctionOpen);
    if (called.empty()) return Status::kEnded;
    open(called);
    write("{");
    return Status::kReading;
  }

  std::string take_attribute(std::string_view opening) {
    const std::string tag = std::exchange(held_, {});
    return std::string(trim(tag.substr(opening.size(), tag.size() - opening.size() - 1)));
  }

  Status read_between_parameters() {
    if (held_.starts_with(kParameterOpen)) {
      if (held_.back() == '>') begin_value(take_attribute(kParameterOpen));
      return Status::kReading;
    }
    if (held_ == kFunctionClose || held_ == kCallClose) {
      write("}");
      return Status::kEnded;
    }
    while (!kParameterOpen.starts_with(held_) && !kFunctionClose.starts_with(held_) &&
           !kCallClose.starts_with(held_)) {
      held_.erase(0, 1);
    }
    return Status::kReading;
  }

  void begin_value(const std::string& key) {
    const auto tool = tools_.parameters.find(*name());
    types_ = tool != tools_.parameters.end() ? grammar::property_types(*tool->second, key)
                                             : grammar::kAnyType;
    if (types_ == grammar::kAnyType) types_ = grammar::kString;
    write(fmt::format("{}\"{}\": {}", parameters_++ == 0 ? "" : ", ", escape(key),
                      types_ == grammar::kString ? "\"" : ""));
    at_value_start_ = true;
    opening_ = 0;
    scanner_ = {};
  }

  // A newline on either side of a value belongs to the tags.
  Status read_value() {
    if (std::exchange(at_value_start_, false) && held_ == "\n") held_.clear();
    const std::string_view unbroken = kParameterClose.substr(1);
    // A list or an object may quote the tag, though never after a raw newline.
    while (!kParameterClose.starts_with(held_) && !kNextParameter.starts_with(held_) &&
           (in_json_string() || !unbroken.starts_with(held_))) {
      if (opening_ == 0 && kAsciiSpace.find(held_.front()) == std::string_view::npos)
        opening_ = held_.front();
      scanner_.read(held_.front());
      value_ += held_.front();
      held_.erase(0, 1);
    }
    const bool is_string = types_ == grammar::kString;
    if (is_string) write(escape(std::exchange(value_, {})));
    if (held_.ends_with(unbroken) || held_ == kNextParameter) {
      write(is_string ? "\"" : as_json(std::exchange(value_, {}), *types_));
      held_ = held_ == kNextParameter ? kParameterOpen : "";
      types_.reset();
    }
    return Status::kReading;
  }

  bool in_json_string() const {
    const unsigned type =
        opening_ == '[' ? grammar::kArray : (opening_ == '{' ? grammar::kObject : 0U);
    return (*types_ & type) != 0 && scanner_.in_string();
  }

  const Tools& tools_;
  std::string held_;  // It may be the start of a tag.
  size_t parameters_ = 0;
  std::optional<unsigned> types_;  // Of the parameter that is being read.
  bool at_value_start_ = false;
  char opening_ = 0;  // The value's first byte that is not white space.
  ValueScanner scanner_;
  std::string value_;
};

}  // namespace

std::unique_ptr<CallReader> read_xml_call(const Tools& tools) {
  return std::make_unique<XmlCallReader>(tools);
}

}  // namespace isoline::text
