#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/json.h"

namespace isoline::api {

// The tools of a request to /v1/responses, as a flat list of functions and custom tools. Those that
// OpenAI hosts are left out.
class ResponsesTools {
 public:
  struct Tool {
    std::string type;
    std::string space;  // Its namespace, if any.
    std::string name;
    Json definition;  // As chat completions list it.
    bool is_active = true;

    std::string flat_name() const;
  };

  // It replaces a tool of the same name.
  void add(const JsonFields& tool);
  // The `tools` of a configuration_update item.
  void update(const JsonFields& change);

  // Sets `tools` and `tool_choice`.
  void add_to_chat(const JsonFields& body, Json& chat) const;

  // By the name that the model knows it by. For any other name, a function of that name.
  Tool find(const std::string& flat_name) const;

 private:
  void add(const JsonFields& tool, const std::string& space, const std::string& preamble);
  std::vector<const Tool*> named_by(const JsonFields& reference) const;
  Json read_choice(const JsonFields& body) const;

  std::vector<Tool> tools_;
  size_t definitions_ = 0;  // And other changes, each of which searches the tools.
};

}  // namespace isoline::api
