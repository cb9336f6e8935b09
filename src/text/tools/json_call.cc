#include "base/error.h"
#include "base/json.h"
#include "base/strings.h"
#include "text/tools/tools.h"
#include "text/tools/value_scanner.h"

namespace isoline::text {
namespace {

std::optional<std::string> as_string(const std::string& text) {
  const Json value = text.starts_with('"') ? Json::parse(text, nullptr, false) : Json();
  return value.is_string() ? std::optional(value.get<std::string>()) : std::nullopt;
}

// {"name": ..., "arguments": ...}, in either order. An object of arguments is passed on as it is
// written, once the name is known.
class JsonCallReader final : public CallReader {
 public:
  explicit JsonCallReader(const Tools& tools)
      : tools_(tools), expecting_(tools.has_tags() ? Part::kBrace : Part::kKey) {}

  Status read(char byte) override {
    if (!skipping_ && !read_structure(byte)) {
      if (!name() || !tools_.has_tags()) return Status::kEndedBefore;
      skipping_ = true;
    }
    if (!skipping_) return expecting_ == Part::kNothing ? Status::kEnded : Status::kReading;
    // The rest of a call that has gone wrong is dropped, up to its closing tag.
    tail_ = (tail_ + byte).substr(tail_.size() == kCallClose.size() ? 1 : 0);
    return tail_ == kCallClose ? Status::kEnded : Status::kReading;
  }

 private:
  enum class Part : uint8_t { kBrace, kKey, kColon, kValue, kComma, kNothing };

  bool read_structure(char byte) {
    const bool is_bare = !token_.empty() && scanner_.is_closed();  // Such as null, or a number.
    if (is_bare && (byte == ',' || byte == '}') && !end_token()) return false;
    if (token_.empty() && kAsciiSpace.find(byte) != std::string_view::npos) return true;
    switch (expecting_) {
      case Part::kBrace: return pass(byte == '{', Part::kKey);
      case Part::kColon: return pass(byte == ':', Part::kValue);
      case Part::kComma: return byte == '}' ? close() : pass(byte == ',', Part::kKey);
      default: return read_token(byte);
    }
  }

  bool pass(bool is_right, Part next) {
    expecting_ = next;
    return is_right;
  }

  bool is_arguments() const { return key_ == "arguments" || key_ == "parameters"; }

  bool read_token(char byte) {
    const bool is_value = expecting_ == Part::kValue;
    if ((!is_value && token_.empty() && byte != '"') || (byte == '<' && !scanner_.in_string())) {
      return false;
    }
    if (token_.empty() && is_value && byte == '{' && is_arguments() && called_ && !name()) {
      open(*called_);
      streaming_ = true;
    }
    if (streaming_) write({&byte, 1});
    if (!streaming_ || token_.empty()) token_ += byte;
    scanner_.read(byte);
    // What is no call is read again, once for each brace that opens within it.
    if (!name() && scanner_.depth() > kMaxJsonDepth) return false;
    const bool is_delimited = token_.find_first_of("\"{[") == 0;
    return !is_delimited || !scanner_.is_closed() || end_token();
  }

  bool end_token() {
    const std::string token = std::exchange(token_, {});
    if (expecting_ == Part::kKey) {
      key_ = as_string(token).value_or("");
      return pass(name() || is_arguments() || key_ == "name" || key_ == "type" || key_ == "id",
                  Part::kColon);
    }
    streaming_ = false;
    if (key_ == "name" && !called_) {
      called_ = as_string(token);
      if (!called_ || called_->empty() || called_->size() > kMaxToolNameBytes) return false;
      // Without tags, only its name tells a call from any other JSON.
      if (!tools_.has_tags() && !tools_.parameters.contains(*called_)) return false;
    }
    if (is_arguments()) held_ = trim(token) == "null" ? "{}" : as_string(token).value_or(token);
    return pass(true, Part::kComma);
  }

  bool close() {
    if (!name() && called_ && (held_ || tools_.has_tags())) {
      open(*called_);
      write(held_.value_or("{}"));
    }
    return pass(true, Part::kNothing);
  }

  const Tools& tools_;
  Part expecting_;
  ValueScanner scanner_;
  std::string token_;
  std::string key_;
  std::optional<std::string> called_;
  std::optional<std::string> held_;  // Arguments that could not be passed on as they came.
  bool streaming_ = false;
  bool skipping_ = false;
  std::string tail_;
};

}  // namespace

std::unique_ptr<CallReader> read_json_call(const Tools& tools) {
  return std::make_unique<JsonCallReader>(tools);
}

}  // namespace isoline::text
