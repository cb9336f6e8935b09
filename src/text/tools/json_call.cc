#include "base/error.h"
#include "base/json.h"
#include "base/strings.h"
#include "text/tools/call_reader.h"
#include "text/value_scanner.h"

namespace isoline::text {
namespace {

std::optional<std::string> as_string(const std::string& text) {
  const Json value = text.starts_with('"') ? Json::parse(text, nullptr, false) : Json();
  return value.is_string() ? std::optional(value.get<std::string>()) : std::nullopt;
}

// {"name": ..., "arguments": ...}, in either order. An object of arguments is passed on as it is
// written, once the name is known.
class JsonCallReader final : public NotationReader {
 public:
  using NotationReader::NotationReader;

  Status read(char byte) override {
    const std::string_view tag = trim(context().tools.format->close.substr(1));
    if (!skipping_ && !read_structure(byte)) {
      if (!call().has_begun || tag.empty() || context().is_doubtful) return Status::kEndedBefore;
      skipping_ = true;
    }
    if (!skipping_) return expecting_ == Part::kNothing ? Status::kEnded : Status::kReading;
    // The rest of a call that has gone wrong is dropped, up to its closing tag.
    tail_ = (tail_ + byte).substr(tail_.size() == tag.size() ? 1 : 0);
    return tail_ == tag ? Status::kEnded : Status::kReading;
  }

 private:
  enum class Part : uint8_t { kKey, kColon, kValue, kComma, kNothing };

  bool read_structure(char byte) {
    const bool is_bare = !token_.empty() && scanner_.is_closed();  // Such as null, or a number.
    if (is_bare && (byte == ',' || byte == '}') && !end_token()) return false;
    if (token_.empty() && is_ascii_space(byte)) return true;
    switch (expecting_) {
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
    if (token_.empty() && is_value && byte == '{' && is_arguments() && !call().name.empty() &&
        !call().has_begun) {
      call().has_begun = streaming_ = true;
    }
    if (streaming_) write({&byte, 1});
    if (!streaming_ || token_.empty()) token_ += byte;
    scanner_.read(byte);
    // What is no call is read again, once for each brace that opens within it.
    if (!call().has_begun && scanner_.depth() > kMaxJsonDepth) return false;
    const bool is_delimited = token_[0] == '"' || token_[0] == '{' || token_[0] == '[';
    return !is_delimited || !scanner_.is_closed() || end_token();
  }

  bool end_token() {
    const std::string token = std::exchange(token_, {});
    if (expecting_ == Part::kKey) {
      key_ = as_string(token).value_or("");
      const bool is_known = is_arguments() || key_ == "name" || key_ == "type" || key_ == "id";
      return pass(is_known || call().has_begun, Part::kColon);
    }
    streaming_ = false;
    if (key_ == "name" && call().name.empty()) {
      const std::string name = as_string(token).value_or("");
      if (name.empty() || name.size() > kMaxToolNameBytes) return false;
      call().name = name;
    }
    if (is_arguments()) held_ = trim(token) == "null" ? "{}" : as_string(token).value_or(token);
    return pass(true, Part::kComma);
  }

  bool close() {
    const bool is_marked = !context().tools.format->marker().empty();
    if (!call().has_begun && !call().name.empty() && (held_ || is_marked)) {
      call().has_begun = true;
      write(held_.value_or("{}"));
    }
    return pass(true, Part::kNothing);
  }

  Part expecting_ = Part::kKey;
  ValueScanner scanner_;
  std::string token_;
  std::string key_;
  std::optional<std::string> held_;  // Arguments that could not be passed on as they came.
  bool streaming_ = false;
  bool skipping_ = false;
  std::string tail_;
};

// An object, which is passed on as it is written.
class JsonArgumentReader final : public NotationReader {
 public:
  using NotationReader::NotationReader;

  Status read(char byte) override {
    if (!call().has_begun && is_ascii_space(byte)) return Status::kReading;
    if (!call().has_begun && byte != '{') return Status::kEndedBefore;
    call().has_begun = true;
    write({&byte, 1});
    scanner_.read(byte);
    return scanner_.is_closed() ? Status::kEnded : Status::kReading;
  }

 private:
  ValueScanner scanner_;
};

}  // namespace

std::unique_ptr<NotationReader> read_json_call(const CallContext& context, Call& call) {
  return std::make_unique<JsonCallReader>(context, call);
}

std::unique_ptr<NotationReader> read_json_arguments(const CallContext& context, Call& call) {
  return std::make_unique<JsonArgumentReader>(context, call);
}

}  // namespace isoline::text
