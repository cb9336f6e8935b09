#pragma once

#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "text/tools/call_format.h"

namespace isoline::text {

// A call, as far as it has been read.
struct Call {
  std::string name;
  bool has_begun = false;  // Its arguments have, so it is more than a mention of the opening.
  std::string arguments;   // JSON text. The reader only appends to it.
};

// What is known of a call before its first byte.
struct CallContext {
  const Tools& tools;
  bool is_constrained;  // A grammar has made it well-formed.
  bool is_doubtful;     // It stands where calls are often only quoted.
};

// Reads the part of a call that has a notation of its own.
class NotationReader {
 public:
  enum class Status : uint8_t {
    kReading,
    kEnded,
    kEndedBefore,  // This byte is no part of the call.
  };

  NotationReader(const CallContext& context, Call& call) : context_(context), call_(call) {}
  NotationReader(const NotationReader&) = delete;
  NotationReader& operator=(const NotationReader&) = delete;
  virtual ~NotationReader() = default;

  virtual Status read(char byte) = 0;
  // The reply has ended within the call. Writes what was held back; or, if the reply is whole, may
  // return some of it to be read again.
  virtual std::string finish(bool /*is_whole*/) { return {}; }

 protected:
  const CallContext& context() const { return context_; }
  Call& call() const { return call_; }
  void write(std::string_view arguments) const { call_.arguments += arguments; }

 private:
  const CallContext& context_;
  Call& call_;
};

// From just after the brace of {"name": ..., "arguments": ...}.
std::unique_ptr<NotationReader> read_json_call(const CallContext& context, Call& call);
// These start after the format's `middle`.
std::unique_ptr<NotationReader> read_json_arguments(const CallContext& context, Call& call);
std::unique_ptr<NotationReader> read_xml_arguments(const CallContext& context, Call& call);
std::unique_ptr<NotationReader> read_python_arguments(const CallContext& context, Call& call);

std::unique_ptr<NotationReader> read_gemma_arguments(const CallContext& context, Call& call);

// A string's bytes as JSON holds them. They need not be whole characters.
std::string escape_bytes(std::string_view text);

// The ways in which a call may open, without their white space.
std::vector<std::string> openings_of(const CallFormat& format, bool in_list);

// Reads one call from its first byte, and forgives other white space than the format's.
class CallReader {
 public:
  using Status = NotationReader::Status;

  // The tools and the openings must outlive it.
  CallReader(const CallContext& context, std::span<const std::string> openings)
      : context_(context), openings_(openings) {}

  // If it ends before the call has begun, this was no call.
  Status read(char byte);
  std::string finish(bool is_whole) { return notation_ ? notation_->finish(is_whole) : ""; }

  const Call& call() const { return call_; }
  bool is_doubtful() const { return context_.is_doubtful; }
  std::string take_arguments() { return std::exchange(call_.arguments, {}); }

 private:
  Status read_opening(char byte);
  Status read_name(char byte);

  CallContext context_;
  std::span<const std::string> openings_;
  bool is_open_ = false;
  std::string held_;
  Call call_;
  std::unique_ptr<NotationReader> notation_;
};

}  // namespace isoline::text
