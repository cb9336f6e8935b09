#include <map>

#include "base/json.h"
#include "base/strings.h"
#include "text/tools/call_reader.h"

namespace isoline::text {
namespace {

using grammar::kGemmaQuote;

// Turns Gemma 4's {key:<|"|>text<|"|>,other:[1,true]} into JSON as it comes.
class GemmaArgumentReader final : public NotationReader {
 public:
  using NotationReader::NotationReader;

  Status read(char byte) override {
    call().has_begun = true;
    held_ += byte;
    if (held_.ends_with(kGemmaQuote)) {
      held_.resize(held_.size() - kGemmaQuote.size());
      if (!in_string_ && !trim(held_).empty()) return Status::kEndedBefore;
      write((in_string_ ? escape_bytes(held_) : "") + '"');
      held_.clear();
      in_string_ = !in_string_;
    } else if (in_string_) {
      for (; !kGemmaQuote.starts_with(held_); held_.erase(0, 1))
        write(escape_bytes(held_.substr(0, 1)));
    } else if (is_punctuation(byte)) {
      return read_punctuation(byte);
    }
    return held_.size() > kMaxWordBytes ? Status::kEndedBefore : Status::kReading;
  }

  std::string finish(bool /*is_whole*/) override {
    if (!kGemmaQuote.starts_with(held_)) write(escape_bytes(held_));
    return {};
  }

 private:
  static constexpr size_t kMaxWordBytes = 4096;

  bool is_punctuation(char byte) const {
    return byte == ':' ? expects_key_
                       : std::string_view("{}[],").find(byte) != std::string_view::npos;
  }

  // It ends a bare word, if there is one.
  Status read_punctuation(char byte) {
    held_.pop_back();
    const std::string word(trim(std::exchange(held_, {})));
    const bool opens = byte == '{' || byte == '[';
    if (!word.empty() && (opens || (expects_key_ && byte != ':'))) return Status::kEndedBefore;
    if (!word.empty()) write(byte == ':' ? to_text(word) : as_value(word));
    write({&byte, 1});
    if (byte == ':' || byte == ',') write(" ");
    if (opens) open_ += byte;
    if (byte == '}' || byte == ']') open_.pop_back();
    expects_key_ = open_.ends_with('{') && (byte == '{' || byte == ',');
    return open_.empty() ? Status::kEnded : Status::kReading;
  }

  // Templates print earlier calls with Python's spelling, and models follow them.
  static std::string as_value(const std::string& word) {
    static const std::map<std::string, std::string> kPython{
        {"True", "true"}, {"False", "false"}, {"None", "null"}};
    if (kPython.contains(word)) return kPython.at(word);
    return !word.starts_with("\xEF\xBB\xBF") && Json::accept(word) ? word : to_text(word);
  }

  std::string held_;  // A bare word, or what may be the start of a closing quote.
  std::string open_;  // Brackets.
  bool in_string_ = false;
  bool expects_key_ = false;
};

}  // namespace

std::unique_ptr<NotationReader> read_gemma_arguments(const CallContext& context, Call& call) {
  return std::make_unique<GemmaArgumentReader>(context, call);
}

}  // namespace isoline::text
