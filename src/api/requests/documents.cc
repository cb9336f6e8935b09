#include "api/requests/documents.h"

#include <fmt/core.h>

#include "base/error.h"
#include "base/json.h"
#include "media/fetch.h"
#include "text/unicode.h"

namespace isoline::api {

std::string read_file_part(const JsonFields& file) {
  if (!file.has("file_data")) file.reject("file_data", "is missing; the server stores no files");
  const auto data = file.require<std::string>("file_data");
  std::string text;
  try {
    text = media::fetch(data.starts_with("data:") ? data : "data:;base64," + data, {}, {});
  } catch (const InputError& error) {
    file.reject("file_data", fmt::format("is refused: {}", error.what()));
  }
  if (text.starts_with("%PDF-") || text.find('\0') != text.npos || !text::is_valid_utf8(text))
    file.reject("file_data", "must be plain text in UTF-8");
  if (text.starts_with("\xEF\xBB\xBF")) text.erase(0, 3);
  return fmt::format("{}\n{}\n{}", document_opening(file), text, kDocumentClose);
}

std::string document_opening(const JsonFields& document) {
  std::string tag = "<document";
  for (const char* key : {"filename", "title", "source", "context"}) {
    const Json* value = document.find(key);
    if (value != nullptr && value->is_string()) tag += fmt::format(" {}={}", key, to_text(*value));
  }
  return tag + ">";
}

}  // namespace isoline::api
