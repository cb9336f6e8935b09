#pragma once

#include <functional>
#include <map>
#include <string>
#include <string_view>

#include "base/error.h"
#include "base/json_fields.h"
#include "support/temporary_folder.h"

namespace isoline::fuzz {

// Named sections, each of which follows a line "== NAME". An empty one serves as a switch.
struct Input {
  explicit Input(std::string_view text);
  std::string text() const;

  bool has(const std::string& name) const { return sections.contains(name); }
  // Empty if there is none.
  std::string operator[](const std::string& name) const;
  // An empty object if there is none.
  JsonFields fields(const std::string& name) const;
  // Writes those of these sections that it has, as files.
  void write(const test::TemporaryFolder& folder, std::initializer_list<const char*> names) const;

  std::map<std::string, std::string> sections;
};

// Each target defines this. An Error is a refusal, and any other exception is a finding.
void run(const Input& input);

// A finding, unless it holds.
void check(bool holds, std::string_view what);
// For what a request reaches, where any Error but an InputError would be a 500.
void as_a_request(const std::function<void()>& action);

// Ends the run if a path in this JSON text might lead out of the target's own folder.
void keep_paths_inside(std::string_view text);

// A safetensors file of the tensors {"NAME": {"dtype": ..., "shape": ...}}, whose offsets would
// never survive a mutation. Each holds its own `fill` of byte values, repeated.
std::string safetensors_of(const JsonFields& tensors);
std::string with_length(std::string_view header);

}  // namespace isoline::fuzz
