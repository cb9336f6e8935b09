#pragma once

#include <memory>
#include <string>
#include <vector>

#include "base/json_fields.h"

// The Jinja that chat templates use, set up as transformers sets it up: trim_blocks, lstrip_blocks,
// loop controls, no escaping, and no way to change the data. What is not implemented is an error.
namespace isoline::text::jinja {

struct Statement;

class Template {
 public:
  // Both throw an InputError that gives the line.
  explicit Template(std::string_view source);
  std::string render(const Json& variables) const;

 private:
  std::shared_ptr<const std::vector<Statement>> body_;
};

}  // namespace isoline::text::jinja
