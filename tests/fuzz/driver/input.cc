#include "fuzz/driver/input.h"

#include <algorithm>
#include <stdexcept>

#include "base/json.h"

namespace isoline::fuzz {
namespace {

constexpr std::string_view kHeading = "\n== ";

size_t bytes_of(const JsonFields& tensor) {
  const auto type = tensor.require<std::string>("dtype");
  size_t bytes = type.ends_with("64") ? 8 : 1;
  if (type.ends_with("32")) bytes = 4;
  if (type.ends_with("16")) bytes = 2;
  for (const size_t extent : tensor.list<size_t>("shape")) {
    if (__builtin_mul_overflow(bytes, extent, &bytes) || bytes > 65'536) fail("too large to try");
  }
  return bytes;
}

}  // namespace

Input::Input(std::string_view text) {
  const std::string all = "\n" + std::string(text.substr(0, text.size() - text.ends_with('\n')));
  for (size_t at = all.find(kHeading); at != std::string::npos;) {
    const size_t start = at + kHeading.size();
    at = all.find(kHeading, start);
    const std::string section = all.substr(start, at - start);
    const size_t end = section.find('\n');
    sections[section.substr(0, end)] = end == std::string::npos ? "" : section.substr(end + 1);
  }
}

std::string Input::text() const {
  std::string all;
  for (const auto& [name, contents] : sections) all += fmt::format("== {}\n{}\n", name, contents);
  return all;
}

std::string Input::operator[](const std::string& name) const {
  return has(name) ? sections.at(name) : "";
}

JsonFields Input::fields(const std::string& name) const {
  return JsonFields::parse(has(name) ? sections.at(name) : "{}", name);
}

void Input::write(const test::TemporaryFolder& folder,
                  std::initializer_list<const char*> names) const {
  for (const char* name : names) {
    if (has(name)) folder.write(name, sections.at(name));
  }
}

void check(bool holds, std::string_view what) {
  if (!holds) throw std::logic_error(fmt::format("it does not hold that {}", what));
}

void as_a_request(const std::function<void()>& action) {
  try {
    action();
  } catch (const InputError&) {
    throw;
  } catch (const Error& error) {
    check(false, fmt::format("the input is blamed for: {}", error.what()));
  }
}

void keep_paths_inside(std::string_view text) {
  for (const char* sign : {"..", "\"/", "\\"}) {
    if (text.find(sign) != std::string_view::npos) fail("a path may lead elsewhere");
  }
}

std::string safetensors_of(const JsonFields& tensors) {
  Json header = tensors.json();
  std::string data;
  for (const std::string& name : tensors.keys()) {
    const auto tensor = tensors.require<JsonFields>(name);
    const size_t bytes = bytes_of(tensor);
    header[name]["data_offsets"] = {data.size(), data.size() + bytes};
    std::vector<size_t> fill = tensor.list<size_t>("fill");
    if (fill.empty()) fill = {0x38};  // A small positive number in every format.
    for (size_t i = 0; i < bytes; ++i) data += static_cast<char>(fill[i % fill.size()]);
  }
  return with_length(to_text(header)) + data;
}

std::string with_length(std::string_view header) {
  const uint64_t length = header.size();
  return std::string(reinterpret_cast<const char*>(&length), sizeof length).append(header);
}

}  // namespace isoline::fuzz
