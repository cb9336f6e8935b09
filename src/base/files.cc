#include "base/files.h"

#include "base/file.h"

namespace isoline {

JsonFields Files::read_json(const std::string& name) const {
  return JsonFields::parse(read_text(name), path_of(name));
}

JsonFields Files::read_json_if_present(const std::string& name) const {
  return has(name) ? read_json(name) : JsonFields::parse("{}", path_of(name));
}

// A dangling link is a damaged file, not an absent one.
bool FolderFiles::has(const std::string& name) const {
  return exists(std::filesystem::symlink_status(path_of(name)));
}

std::string FolderFiles::read_text(const std::string& name) const {
  return read_text_file(path_of(name));
}

std::string FolderFiles::read_bytes(const std::string& name) const {
  const File file(path_of(name));
  std::string bytes(file.size(), '\0');
  file.read(0, std::as_writable_bytes(std::span(bytes)));
  return bytes;
}

}  // namespace isoline
