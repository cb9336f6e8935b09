#include "text/tools/call_reader.h"

#include <algorithm>

#include "base/json.h"
#include "base/strings.h"

namespace isoline::text {

std::string escape_bytes(std::string_view text) {
  std::string escaped;
  for (const char byte : text) {
    const bool is_plain = static_cast<uint8_t>(byte) >= 0x20 && byte != '"' && byte != '\\';
    const std::string quoted = is_plain ? "" : to_text(std::string(1, byte));
    escaped += is_plain ? std::string(1, byte) : quoted.substr(1, quoted.size() - 2);
  }
  return escaped;
}

std::vector<std::string> openings_of(const CallFormat& format, bool in_list) {
  // A JSON call's keys may come in any order, so its opening ends with its brace.
  const size_t unused = format.is_json() ? CallFormat::kJsonOpen.size() - 1 : 0;
  const std::string open = without_spaces(format.open.substr(0, format.open.size() - unused));
  std::vector<std::string> openings{without_spaces(format.list_open) + open};
  if (!format.other_open.empty()) openings.emplace_back(format.other_open);
  if (in_list) openings.push_back(open);
  return openings;
}

CallReader::Status CallReader::read(char byte) {
  if (notation_) return notation_->read(byte);
  return is_open_ ? read_name(byte) : read_opening(byte);
}

CallReader::Status CallReader::read_opening(char byte) {
  if (is_ascii_space(byte)) return Status::kReading;
  const std::string longer = held_ + byte;
  if (std::ranges::any_of(
          openings_, [&](const std::string& opening) { return opening.starts_with(longer); })) {
    held_ = longer;
    return Status::kReading;
  }
  if (std::ranges::count(openings_, held_) == 0) return Status::kEndedBefore;
  is_open_ = true;
  held_.clear();
  if (context_.tools.format->is_json()) notation_ = read_json_call(context_, call_);
  return read(byte);
}

CallReader::Status CallReader::read_name(char byte) {
  const CallFormat& format = *context_.tools.format;
  const std::string_view middle = format.end_of_name();
  held_ += byte;
  if (!held_.ends_with(middle)) {
    const auto offered = context_.tools.parameters.lower_bound(held_);
    const bool is_offered =
        offered != context_.tools.parameters.end() && offered->first.starts_with(held_);
    const bool is_prose = trim(held_).find_first_of(kAsciiSpace) != std::string_view::npos;
    // Where `middle` starts a line, nothing else may.
    const size_t line = held_.find('\n');
    const bool fits_line =
        line == held_.npos || (format.middle.starts_with('\n') &&
                               middle.starts_with(std::string_view(held_).substr(line + 1)));
    const bool may_be_name = fits_line && held_.size() <= 2 * kMaxToolNameBytes &&
                             (!is_prose || is_offered || !format.marker().empty());
    return may_be_name ? Status::kReading : Status::kEndedBefore;
  }

  std::string_view name = std::string_view(held_).substr(0, held_.size() - middle.size());
  if (!format.id_marker.empty()) name = name.substr(0, name.find(format.id_marker));
  if (format.is_numbered) name = name.substr(0, name.rfind(':'));
  if (trim(name).empty() || trim(name).size() > kMaxToolNameBytes) return Status::kEndedBefore;
  call_.name = trim(name);
  switch (format.arguments) {
    case grammar::Notation::kParameters: notation_ = read_xml_arguments(context_, call_); break;
    case grammar::Notation::kKeywords: notation_ = read_python_arguments(context_, call_); break;
    case grammar::Notation::kGemma: notation_ = read_gemma_arguments(context_, call_); break;
    default: notation_ = read_json_arguments(context_, call_);
  }
  return trim(format.middle).empty() ? notation_->read(byte) : Status::kReading;
}

}  // namespace isoline::text
