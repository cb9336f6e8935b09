#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "base/json_fields.h"

namespace isoline::text {

// How a family of models writes a call.
enum class CallSyntax : uint8_t {
  kHermes,   // <tool_call>{"name": "f", "arguments": {...}}</tool_call>
  kQwenXml,  // <tool_call><function=f><parameter=key>value</parameter></function></tool_call>
  kLlama,    // {"name": "f", "parameters": {...}}
};

inline constexpr std::string_view kCallOpen = "<tool_call>";
inline constexpr std::string_view kCallClose = "</tool_call>";
inline constexpr std::string_view kFunctionOpen = "<function=";
inline constexpr size_t kMaxToolNameBytes = 256;

// Reads one call, from just after its opening.
class CallReader {
 public:
  enum class Status : uint8_t {
    kReading,
    kEnded,
    kEndedBefore,  // This byte is no part of the call.
  };

  CallReader() = default;
  CallReader(const CallReader&) = delete;
  CallReader& operator=(const CallReader&) = delete;
  virtual ~CallReader() = default;

  // If it ends without a name, this was no call. A name is never taken back.
  virtual Status read(char byte) = 0;
  // The reply stops within the call: writes what was held back.
  virtual void cut_short() {}

  const std::optional<std::string>& name() const { return name_; }
  std::string take_arguments() { return std::exchange(arguments_, {}); }

 protected:
  void open(std::string name) { name_ = std::move(name); }
  void write(std::string_view arguments) { arguments_ += arguments; }

 private:
  std::optional<std::string> name_;
  std::string arguments_;
};

// The tools that one request offers.
struct Tools {
  CallSyntax syntax;
  std::map<std::string, std::shared_ptr<const Json>> parameters;  // Schemas, by the tool's name.

  bool has_tags() const { return syntax != CallSyntax::kLlama; }
  std::string_view opening() const { return has_tags() ? kCallOpen : "{"; }
  // Text that goes with calls, and means nothing.
  std::string_view filler(bool after_call) const {
    if (has_tags()) return after_call ? kCallClose : "";
    return after_call ? ";" : "<|python_tag|>";
  }

  // The reader must not outlive this.
  std::unique_ptr<CallReader> read_call() const;
};

std::unique_ptr<CallReader> read_json_call(const Tools& tools);
std::unique_ptr<CallReader> read_xml_call(const Tools& tools);

inline std::unique_ptr<CallReader> Tools::read_call() const {
  return syntax == CallSyntax::kQwenXml ? read_xml_call(*this) : read_json_call(*this);
}

}  // namespace isoline::text
